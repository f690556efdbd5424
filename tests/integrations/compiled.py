"""A function under our backend of `torch.compile`, with what the backend made of it."""

import torch

from tvm_tile.torch.backend import compile_graph, inference, rewrite, training

_KERNELS = {
    function: name.upper()
    for table in (inference.KERNELS, training.KERNELS)
    for name, function in table.items()
}


class Compiled:
    def __init__(self, function, **options):
        self.graphs = []
        self.__wrapped__ = function  # `generate` reads the signature.
        self._compiled = torch.compile(function, backend=self._backend, **options)

    def _backend(self, module, inputs):
        self.graphs.append(rewrite(module).graph)
        return compile_graph(module, inputs)

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)

    @property
    def calls(self):
        """The names of the graphs' calls, with those of our kernels in capitals."""
        targets = [node.target for graph in self.graphs for node in graph.nodes if node.op.startswith("call")]
        names = [
            _KERNELS.get(each)
            or _KERNELS.get(getattr(each, "__wrapped__", None))
            or getattr(each, "__name__", each)
            for each in targets
        ]
        return " ".join(name for name in names if name != "_log_api_usage_once")
