"""The few parts of CuPy that the CUDA pipeline calls, on host memory.

Work on a stream happens only when something waits for it, or, with ``eager``, as soon as its
stream allows. Reading a chunk too early, or reusing one too early, gives wrong bytes under one of
the two. This proves the pipeline's own logic, and nothing about a GPU.
"""

import ctypes
import types

import numpy


def make(eager):
    """Returns a new module to stand in ``sys.modules["cupy"]``."""
    cupy = types.ModuleType("cupy")
    cupy.pinned, cupy.temporaries = [], []
    devices, entered, current = [0], [], {}
    cupy.driver_error, cupy.registered = None, {}

    class Device:
        def __init__(self, id):
            self.id = id

        def __enter__(self):
            devices.append(self.id)

        def __exit__(self, *error):
            devices.pop()

    class Event:
        def __init__(self, stream):
            self.stream, self.count = stream, len(stream.work)

        def synchronize(self):
            while self.stream.done < self.count:
                self.stream.done += 1
                self.stream.work[self.stream.done - 1]()

    class Stream:
        def __init__(self, non_blocking=False):
            self.device_id, self.work, self.done = devices[-1], [], 0
            self.eager = eager and non_blocking

        def __enter__(self):
            entered.append(self.use())

        def __exit__(self, *error):
            # As in CuPy, this goes back to the enclosing block's stream, and forgets any `use`.
            entered.pop()
            own = [stream for stream in entered if stream.device_id == self.device_id]
            current[self.device_id] = own[-1] if own else defaults[self.device_id]

        def use(self):
            assert self.device_id == devices[-1], "the stream belongs to another device"
            current[self.device_id] = self
            return self

        def queue(self, action):
            self.work.append(action)
            if self.eager:
                self.synchronize()

        def record(self):
            assert self.device_id == devices[-1], "the event belongs to another device"
            return Event(self)

        def wait_event(self, event):
            self.queue(event.synchronize)

        def synchronize(self):
            Event(self).synchronize()

    defaults = {}
    for number in (0, 1):
        with Device(number):
            defaults[number] = Stream()

    def get_current_stream():
        return current.get(devices[-1], defaults[devices[-1]])

    def count_devices():
        if cupy.driver_error:
            raise RuntimeError(cupy.driver_error)
        return len(defaults)

    class PinnedMemory:
        def __init__(self, size, flags=0):
            self.bytes, self.device_id = numpy.full(size, 0xEE, "u1"), devices[-1]
            cupy.pinned.append(self)

    def host_register(address, size, flags):
        assert type(address) is int and not cupy.registered
        cupy.registered[address] = size

    class MemoryPointer:
        def __init__(self, array):
            self.array = array

        def copy_to_host_async(self, address, size, stream):
            self._queue(address, size, stream, lambda own: ctypes.memmove(address, own, size))

        def copy_from_host_async(self, address, size, stream):
            self._queue(address, size, stream, lambda own: ctypes.memmove(own, address, size))

        def _queue(self, address, size, stream, move):
            array = self.array
            assert type(address) is int
            assert array.flags.c_contiguous and size == array.nbytes
            assert stream.device_id == array.device.id == devices[-1]
            assert stream not in defaults.values(), "copies need a stream of their own"
            offsets = [(address - p.bytes.ctypes.data, p.bytes.size) for p in cupy.pinned]
            offsets += [(address - start, room) for start, room in cupy.registered.items()]
            assert any(0 <= at <= room - size for at, room in offsets), "the memory is not pinned"
            stream.queue(lambda: move(array.memory.ctypes.data))

    class ndarray:
        def __init__(self, memory, device):
            self.memory, self.device = memory, Device(device)
            for name in ("shape", "dtype", "size", "ndim", "nbytes", "itemsize"):
                setattr(self, name, getattr(memory, name))
            self.flags = types.SimpleNamespace(
                c_contiguous=memory.flags.c_contiguous, f_contiguous=memory.flags.f_contiguous
            )

        data = property(MemoryPointer)
        T = property(lambda self: ndarray(self.memory.T, self.device.id))

        def __array__(self, *args, **kwargs):
            raise TypeError("Implicit conversion to a NumPy array is not allowed.")

        def __getitem__(self, index):
            return ndarray(self.memory[index], self.device.id)

        def copy(self, order):
            twin = empty(self.shape, self.dtype)
            copyto(twin, self)
            return twin

    def empty(shape, dtype):
        array = ndarray(numpy.full(shape, 99, dtype), devices[-1])
        cupy.temporaries.append(array.nbytes)
        return array

    def copyto(target, source):
        assert target.device.id == source.device.id == devices[-1]
        get_current_stream().queue(lambda: numpy.copyto(target.memory, source.memory))

    def computed(memory, values, device):
        """Returns an array that holds ``values`` once its device's compute stream has run."""
        defaults[device].queue(lambda: numpy.copyto(memory, values))
        return ndarray(memory, device)

    cupy.ndarray, cupy.empty, cupy.copyto, cupy.computed = ndarray, empty, copyto, computed
    cupy.finish = lambda: [stream.synchronize() for stream in defaults.values()]
    cupy.cuda = types.SimpleNamespace(
        Stream=Stream,
        is_available=lambda: count_devices() > 0,  # It raises, as before CuPy 14.
        runtime=types.SimpleNamespace(
            getDeviceCount=count_devices,
            hostRegister=host_register,
            hostUnregister=cupy.registered.pop,
        ),
        get_current_stream=get_current_stream,
        PinnedMemory=PinnedMemory,
        PinnedMemoryPointer=lambda memory, offset: memory.bytes[offset:].data,
    )
    return cupy
