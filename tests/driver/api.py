"""The functions of CUDA's driver and runtime that TVM, NVRTC and the package's host code call.

A parameter that is annotated `int` has 32 bits. The others are pointers, handles and sizes.
"""

from dataclasses import dataclass, field

import numpy as np

from .errors import Code, Refusal, log, require
from .kernels import FATBIN, STATIC_SHARED, Function, Module, encode_map
from .machine import NAME, Machine, report
from .memory import TOTAL_BYTES, Clock, Stream

FUNCTIONS = {}
_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3
_MOST_DYNAMIC_SHARED, _LARGE_CLUSTERS = 8, 14  # In CUfunction_attribute.
_CLUSTER_DIMENSION, _DEPENDENT_LAUNCH = 4, 6  # In CUlaunchAttributeID.
_RELEASE_THRESHOLD = 4


def call(needs):
    """Export a method, which needs "nothing", a "device" or a "context"."""

    def export(method):
        method.needs = needs
        FUNCTIONS[method.__name__] = method
        return method

    return export


@dataclass
class Event:
    clock: Clock = field(default_factory=Clock)
    seconds: float = 0


@dataclass
class Graph:
    operations: list


@dataclass
class Pool:
    release_threshold: int = 0


class Driver(Machine):
    def __init__(self, client):
        super().__init__()
        self.client = client
        self.pools = [self.add(Pool()) for _ in self.cards]
        log("init")

    def answer(self, name, thread, arguments):
        function, self.thread = FUNCTIONS[name], self.threads[thread]
        is_runtime = name.startswith("cuda")
        if function.needs != "nothing":
            if is_runtime and self.version < 13000:
                return Code.INSUFFICIENT_DRIVER
            if not self.cards:
                return Code.NO_DEVICE
        try:
            if function.needs == "context":
                if self.broken:
                    return self.broken
                # The runtime makes a thread's context current by itself, and the driver does not.
                self.thread.has_context |= is_runtime
                require(self.thread.has_context, Code.INVALID_CONTEXT, "this thread has no context")
            return function(self, *arguments) or Code.SUCCESS
        except Refusal as refusal:
            report(Refusal(refusal.code, f"{name}: {refusal}"))
            return refusal.code

    def _stream(self, handle):
        return self.stream(handle, self.thread.device)

    def _give(self, out, value):
        self.client.pack("Q", out, self.add(value))

    # Errors and devices

    @call("nothing")
    def cudaGetErrorName(self, code: int):
        return self.client.new_text(f"CUDA_ERROR_{Code(code).name}")

    @call("nothing")
    def cudaGetErrorString(self, code: int):
        return self.cudaGetErrorName(code)

    @call("nothing")
    def cuGetErrorName(self, code: int, out):
        self.client.pack("Q", out, self.cudaGetErrorName(code))

    @call("nothing")
    def cuGetErrorString(self, code: int, out):
        self.cuGetErrorName(code, out)

    @call("nothing")
    def cudaGetLastError(self):
        return self.broken

    @call("nothing")
    def cudaPeekAtLastError(self):
        return self.broken

    @call("nothing")
    def cuDriverGetVersion(self, out):
        self.client.pack("i", out, self.version)

    @call("device")
    def cuInit(self, flags: int):
        require(flags == 0, Code.INVALID_VALUE, "the flags must be 0")

    @call("device")
    def cudaGetDeviceCount(self, out):
        self.client.pack("i", out, len(self.cards))

    @call("device")
    def cudaGetDevice(self, out):
        self.client.pack("i", out, self.thread.device)

    @call("device")
    def cudaSetDevice(self, device: int):
        self.card(device)
        self.thread.device, self.thread.has_context = device, True

    @call("device")
    def cuDeviceGetName(self, out, size: int, device: int):
        self.card(device)
        self.client.write(out, NAME.encode()[: size - 1] + b"\0")

    @call("device")
    def cudaDeviceGetAttribute(self, out, attribute: int, device: int):
        card = self.card(device)
        # By their numbers in cudaDeviceAttr.
        values = {1: 1024, 2: 1024, 3: 1024, 4: 64, 8: STATIC_SHARED, 10: 32, 12: 65536, 13: 10**6, 38: 2**20}
        values |= {16: card.multiprocessors, 75: card.capability // 10, 76: card.capability % 10}
        require(attribute in values, Code.NOT_SUPPORTED, f"the stand-in lacks attribute {attribute}")
        self.client.pack("i", out, values[attribute])

    @call("device")
    def cudaGetDeviceProperties(self):
        raise Refusal(Code.NOT_SUPPORTED, "the stand-in lacks it")

    # Memory

    @call("context")
    def cudaMemGetInfo(self, free, total):
        for out in (free, total):
            self.client.pack("Q", out, TOTAL_BYTES)

    @call("context")
    def cudaMalloc(self, out, size):
        self.require_no_capture("memory is allocated")
        self.client.pack("Q", out, self.memory.allocate(size, self.thread.device).address if size else 0)

    @call("context")
    def cudaFree(self, address):
        if address:
            self.require_no_capture("memory is freed")
            allocation = self.memory.starting_at(address)
            for stream in self.streams:
                if stream.device == allocation.device:
                    self.synchronize(stream)
            allocation.release()

    @call("context")
    def cudaMallocHost(self, out, size):
        self.client.pack("Q", out, self.client.allocate(size))

    @call("context")
    def cudaFreeHost(self, address):
        pass

    @call("context")
    def cuMemAllocAsync(self, out, size, handle):
        require(size > 0, Code.INVALID_VALUE, "the size is 0")
        stream = self._stream(handle)
        allocation = self.memory.allocate(size, stream.device)

        def allocate(stream):
            allocation.is_live = True  # A graph gets the same address at each launch.
            allocation.use(stream, writes=True)

        self.enqueue(stream, allocate)
        self.client.pack("Q", out, allocation.address)
        log("allocate", address=allocation.address, stream=handle)

    @call("context")
    def cuMemFreeAsync(self, address, handle):
        allocation = self.memory.starting_at(address)

        def free(stream):
            allocation.use(stream, writes=True)
            allocation.release()

        self.enqueue(self._stream(handle), free)
        log("free", address=address, stream=handle)

    @call("device")
    def cuDeviceGetMemPool(self, out, device: int):
        self.card(device)
        self.client.pack("Q", out, self.pools[device])

    def _pool(self, handle, attribute):
        self.require_no_capture("a pool's attribute is used")
        require(attribute == _RELEASE_THRESHOLD, Code.NOT_SUPPORTED, "the stand-in has only the threshold")
        return self.find(handle, Pool)

    @call("device")
    def cuMemPoolGetAttribute(self, handle, attribute: int, out):
        self.client.pack("Q", out, self._pool(handle, attribute).release_threshold)

    @call("device")
    def cuMemPoolSetAttribute(self, handle, attribute: int, value):
        (self._pool(handle, attribute).release_threshold,) = self.client.unpack("Q", value)

    @call("context")
    def cudaMemcpyAsync(self, target, source, size, kind: int, handle):
        require(kind in (_TO_DEVICE, _TO_HOST, _ON_DEVICE), Code.NOT_SUPPORTED, f"a copy of kind {kind}")
        if size == 0:
            return Code.SUCCESS
        stream = self._stream(handle)
        if kind != _TO_DEVICE:
            read, read_part = self.memory.stretch(source, size)
        if kind != _TO_HOST:
            written, written_part = self.memory.stretch(target, size)

        def copy(stream):
            if kind == _TO_HOST:
                read.use(stream, writes=False)
                self.client.write(target, read.data[read_part].tobytes())
                return
            written.use(stream, writes=True)
            if kind == _TO_DEVICE:
                written.data[written_part] = np.frombuffer(self.client.read(source, size), np.uint8)
                return
            read.use(stream, writes=False)
            if not (read.is_untouched and written.is_untouched):  # As in a timer's flush of the cache.
                written.data[written_part] = read.data[read_part]

        self.enqueue(stream, copy)
        if kind == _TO_HOST:  # A copy to pageable memory returns when it is done.
            self.synchronize(stream)
        return self.broken

    @call("context")
    def cudaMemcpyPeerAsync(self, target, target_device: int, source, source_device: int, size, handle):
        return self.cudaMemcpyAsync(target, source, size, _ON_DEVICE, handle)

    # Streams, events and graphs

    @call("context")
    def cudaStreamCreateWithFlags(self, out, non_blocking: int):
        self.streams.append(Stream(self.thread.device, blocking=not non_blocking))
        self._give(out, self.streams[-1])

    @call("context")
    def cudaStreamCreate(self, out):
        self.cudaStreamCreateWithFlags(out, 0)

    @call("context")
    def cudaStreamDestroy(self, handle):
        self.find(handle, Stream, remove=True)

    @call("context")
    def cudaStreamSynchronize(self, handle):
        self.synchronize(self._stream(handle))
        return self.broken

    @call("context")
    def cudaStreamWaitEvent(self, handle, event):
        self._stream(handle).clock.join(self.find(event, Event).clock)

    @call("context")
    def cudaEventCreate(self, out):
        self._give(out, Event())

    @call("context")
    def cudaEventDestroy(self, event):
        self.find(event, Event, remove=True)

    @call("context")
    def cudaEventRecord(self, handle, stream):
        event = self.find(handle, Event)

        def record(stream):
            event.clock, event.seconds = Clock(stream.clock), self.busy_seconds

        self.enqueue(self._stream(stream), record)

    @call("context")
    def cudaEventSynchronize(self, event):
        self.host_clock.join(self.find(event, Event).clock)

    @call("context")
    def cudaEventElapsedTime(self, out, start, end):
        """The time that the simulator took, which says nothing of a GPU."""
        self.client.pack("f", out, 1000 * (self.find(end, Event).seconds - self.find(start, Event).seconds))

    @call("context")
    def cudaStreamBeginCapture(self, handle):
        require(handle, Code.STREAM_CAPTURE_UNSUPPORTED, "the default stream cannot be captured")
        self._stream(handle).captured = []

    @call("context")
    def cuStreamIsCapturing(self, handle, out):
        self.client.pack("i", out, self._stream(handle).captured is not None)

    @call("context")
    def cudaStreamEndCapture(self, handle, out):
        stream = self._stream(handle)
        self._give(out, Graph(stream.captured))
        stream.captured = None

    @call("context")
    def cudaGraphInstantiate(self, out, graph):
        self._give(out, self.find(graph, Graph))

    @call("context")
    def cudaGraphLaunch(self, graph, handle):
        for operation in self.find(graph, Graph).operations:
            self.enqueue(self._stream(handle), operation)

    @call("context")
    def cudaGraphDestroy(self, graph):
        self.find(graph, Graph, remove=True)

    @call("context")
    def cudaGraphExecDestroy(self, graph):
        self.cudaGraphDestroy(graph)

    # Kernels

    @call("context")
    def cuModuleLoadData(self, out, image):
        magic, header, size = self.client.unpack("4s2xHQ", image)
        require(magic == FATBIN, Code.NOT_SUPPORTED, "the stand-in runs only fatbins, since they hold PTX")
        device = self.thread.device
        module = Module(self.client.read(image, header + size), device, self.card(device))
        self._give(out, module)
        log("load", device=device, arch=module.arch, jit=module.is_jit)

    @call("context")
    def cuModuleUnload(self, module):
        self.find(module, Module, remove=True).is_loaded = False
        log("unload")

    @call("context")
    def cuModuleGetFunction(self, out, module, name):
        self._give(out, self.find(module, Module).function(self.client.read_text(name)))

    @call("context")
    def cuFuncSetAttribute(self, handle, attribute: int, value: int):
        function = self.find(handle, Function)
        if attribute == _LARGE_CLUSTERS:
            function.largest_cluster = 16 if value else 8
            return
        require(attribute == _MOST_DYNAMIC_SHARED, Code.NOT_SUPPORTED, f"attribute {attribute} is missing")
        function.allow_shared(value)

    @call("context")
    def cuTensorMapEncodeTiled(
        self, out, dtype: int, rank: int, address, shape, strides, box, steps, interleave: int, swizzle: int,
        promotion: int, nan_fill: int,
    ):  # fmt: skip
        require(self.card(self.thread.device).capability >= 90, Code.NOT_SUPPORTED, "this card has no TMA")
        require(out % 64 == 0, Code.INVALID_VALUE, "a map must be aligned to 64 bytes")
        require(1 <= rank <= 5 and promotion <= 3, Code.INVALID_VALUE, "the rank or the promotion is wrong")
        require(not interleave and swizzle <= 3, Code.NOT_SUPPORTED, "the stand-in lacks this layout")
        shape, strides = self.client.unpack(f"{rank}Q", shape), self.client.unpack(f"{rank - 1}Q", strides)
        box, steps = (self.client.unpack(f"{rank}I", each) for each in (box, steps))
        data, item_size = encode_map(dtype, address, shape, strides, box, steps, swizzle, bool(nan_fill))
        reach = sum((extent - 1) * step for extent, step in zip(shape, (item_size, *strides), strict=True))
        self.memory.stretch(address, reach + item_size)
        self.client.write(out, data)
        log("map", shape=shape, strides=(item_size, *strides))

    @call("context")
    def cuLaunchKernelEx(self, configuration, handle, pointers):
        function, device = self.find(handle, Function), self.thread.device
        *sizes, shared, stream_handle, attributes, count = self.client.unpack("7I4xQQI", configuration)
        grid, block, cluster, stream = tuple(sizes[:3]), tuple(sizes[3:]), None, self._stream(stream_handle)
        for n in range(count):
            attribute, *extents = self.client.unpack("I4x3I", attributes + 72 * n)
            if attribute == _DEPENDENT_LAUNCH:  # It allows an overlap, and promises none.
                continue
            require(attribute == _CLUSTER_DIMENSION, Code.NOT_SUPPORTED, f"attribute {attribute} is missing")
            cluster = tuple(extents)
        is_current = function.module.device == device == stream.device
        require(is_current, Code.INVALID_HANDLE, "the kernel or the stream is another device's")
        function.check(grid, block, cluster, shared)
        parameters = function.kernel.entry.parameters
        addresses = self.client.unpack(f"{len(parameters)}Q", pointers)
        arguments = [self.client.read(at, each.size) for at, each in zip(addresses, parameters, strict=True)]
        log("launch", name=function.name, device=device, stream=stream_handle, shared=shared)
        shape = grid, block, cluster
        self.enqueue(stream, lambda stream: function.run(self.memory, stream, arguments, shape, shared))
