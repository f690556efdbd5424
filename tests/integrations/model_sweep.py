"""Compare every causal, masked and sequence-to-sequence model of Transformers with its "eager" attention.

`python -m tests.integrations.model_sweep [MODEL_TYPE ...]` prints a line for each model, and then the counts.
It downloads nothing. It fails if any model is wrong, or ends in an error that is not one of our refusals.
"""

import resource
import sys
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch
import transformers

from tests.integrations import tiny_models
from tvm_tile.transformers import attention, register

TOLERANCE = 2e-4
"""Of the largest logit. A mask that is wrong in one place moves the logits by a hundred times more."""
MEMORY = 8 << 30
LENGTH, PADDING = 16, 5


def _inputs(model, padding):
    tokens = torch.randint(5, 90, (2, LENGTH), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    if padding:
        mask[0, slice(PADDING) if padding == "left" else slice(-PADDING, None)] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def forward(model, padding=None):
    inputs = _inputs(model, padding)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :9].flip(0)
    if padding is None:
        del inputs["attention_mask"]
    return model(**inputs).logits


def generate(model, padding=None, **options):
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 2
    output = model.generate(
        **_inputs(model, padding), **options, pad_token_id=0, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(output.logits)


FORWARD = {
    "plain": forward,
    "right": partial(forward, padding="right"),
    "left": partial(forward, padding="left"),
}
GENERATE = {
    "generate": generate,
    "generate-left": partial(generate, padding="left"),
    "static": partial(generate, cache_implementation="static"),
    "static-left": partial(generate, padding="left", cache_implementation="static"),
}


@dataclass
class Outcome:
    verdict: str
    """One of "equal", "refused", "wrong", "crashed" and "unbuilt", where even "eager" does not run."""
    detail: str = ""
    errors: dict = field(default_factory=dict)
    """The error of each run that "eager" can do, relative to its largest logit."""
    calls: int = 0
    """The calls of our kernel in the plain run."""
    dense_calls: int = 0
    """Those of them that had a dense mask."""
    is_sensitive: bool = False
    """Whether the comparison fails when the kernel is given its keys in reverse order."""


def _logits(run, model):
    torch.manual_seed(0)  # Some models hash at random.
    with torch.no_grad():
        return run(model)


def _error(logits, expected):
    if not torch.equal(is_finite := expected.isfinite(), logits.isfinite()):
        return float("inf")
    return float((logits - expected)[is_finite].abs().max() / expected[is_finite].abs().max())


def _eager_model(task, kind):
    """The first tiny configuration that runs, and its model."""
    for layers, key_heads in (4, 2), (4, 4), (None, 2), (None, 4):
        try:
            config = tiny_models.tiny_config(task, kind, layers, key_heads)
            if (count := tiny_models.count_parameters(task, config)) > tiny_models.MOST_PARAMETERS:
                raise MemoryError(f"{count} parameters")
            model = tiny_models.tiny_model(task, config, "eager")
            if not _logits(forward, model).isfinite().all():
                raise FloatingPointError("the logits are not finite")
        except Exception as error:
            if (layers, key_heads) == (4, 2):
                first = error
        else:
            return config, model
    raise first


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def compare(task, kind):
    try:
        config, eager = _eager_model(task, kind)
    except Exception as error:
        return Outcome("unbuilt", _describe(error))
    runs, expected = FORWARD | (GENERATE if task != "masked" else {}), {}
    for name, run in runs.items():
        with suppress(Exception):  # Many models have no static cache, for one.
            expected[name] = _logits(run, eager)

    outcome = Outcome("equal")
    try:
        ours = tiny_models.tiny_model(task, config, register(), eager.state_dict())
        for name in expected:
            outcome.errors[name] = _error(_logits(runs[name], ours), expected[name])
        eager.set_attn_implementation(register())
        outcome.errors["switched"] = _error(_logits(forward, eager), expected["plain"])
    except Exception as error:
        is_refusal = isinstance(error, NotImplementedError) and 'attn_implementation="eager"' in str(error)
        outcome.verdict, outcome.detail = "refused" if is_refusal else "crashed", _describe(error)
    if wrong := {name: f"{each:.1e}" for name, each in outcome.errors.items() if not each <= TOLERANCE}:
        outcome.verdict, outcome.detail = "wrong", str(wrong)
    if outcome.verdict == "equal":
        _watch_kernel(outcome, ours, expected["plain"])
    return outcome


@contextmanager
def in_place_of_attention(function):
    """Calls with a dense mask and calls with a lazy one go to `function`, not to the custom op."""
    with (
        mock.patch("tvm_tile.transformers.attention", function),
        mock.patch("tvm_tile.torch.masks.attention", function),
    ):
        yield function


def _watch_kernel(outcome, model, expected):
    with in_place_of_attention(mock.Mock(wraps=attention)) as spy:
        _logits(forward, model)
    outcome.calls = spy.call_count
    outcome.dense_calls = sum(call.kwargs["mask"] is not None for call in spy.call_args_list)
    with in_place_of_attention(lambda q, k, v, **rest: attention(q, k.flip(2), v, **rest)):
        outcome.is_sensitive = _error(_logits(forward, model), expected) > 10 * TOLERANCE


def main(kinds):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts = Counter()
    for task, (_, known) in tiny_models.TASKS.items():
        for kind in (each for each in known if each in kinds or not kinds):
            outcome = compare(task, kind)
            counts[outcome.verdict] += 1
            counts["runs"] += len(outcome.errors)
            counts["reach the kernel"] += outcome.calls > 0
            counts["with no dense mask"] += outcome.calls > 0 and outcome.dense_calls == 0
            counts["notice a broken kernel"] += outcome.is_sensitive
            summary = outcome.detail or (
                f"{len(outcome.errors)} runs, error {max(outcome.errors.values()):.0e}, "
                f"{outcome.calls} calls, {outcome.dense_calls} dense, sensitive: {outcome.is_sensitive}"
            )
            print(f"{task:8}{kind:28}{outcome.verdict:9}{summary}", flush=True)
    print(", ".join(f"{name}: {count}" for name, count in counts.items()))
    return counts["wrong"] + counts["crashed"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
