"""Lets SGLang run on a CPU with no GPU packages. Its scheduler, cache, publisher and request code are untouched."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

GPU_PACKAGES = ("sgl_kernel", "torchvision")


def placeholder(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Placeholder(f"{owner.__name__}.{name}", (), {})


class Placeholder(type):
    """It can be imported, subclassed and named in annotations, but not called."""

    __getattr__ = placeholder

    def __call__(cls, *arguments, **options):
        raise RuntimeError(f"{cls.__name__} needs a GPU")


class PlaceholderModule(ModuleType):
    __getattr__ = placeholder


class GpuPackages:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        only_asks = sys._getframe(2).f_code.co_name == "find_spec"  # transformers would use it if it heard yes
        if name.split(".")[0] not in GPU_PACKAGES or (name == "torchvision" and only_asks):
            return None
        return ModuleSpec(name, cls, is_package=True)

    @staticmethod
    def create_module(spec):
        return PlaceholderModule(spec.name)

    @staticmethod
    def exec_module(module):
        """There is nothing in it."""


def tell_padding(module):
    """DP attention pads an idle rank's batch, and asks the backend how long the padding's sequences are."""
    module.TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1


def send_plain_indices(module):
    """A prefill would put its pages' numbers in pinned memory. It now passes them as it does to other backends."""
    module.MooncakeKVSender.supports_host_tensor_indices = False


AMENDMENTS = {
    "sglang.srt.layers.attention.torch_native_backend": tell_padding,
    "sglang.srt.disaggregation.mooncake.conn": send_plain_indices,
}


class Amended:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in AMENDMENTS:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_amend(module):
            execute(module)
            AMENDMENTS[name](module)

        spec.loader.exec_module = execute_and_amend
        return spec


sys.meta_path[:] = [Amended, *sys.meta_path, GpuPackages]
