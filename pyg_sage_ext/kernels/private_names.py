"""The names that we use of torch and Numba, though neither promises to keep them.

A release that drops one gives an error on import, and not an AttributeError in the middle of a run.
"""

import pkgutil
import sys

# For each library, the newest release that is known to have them, and the names.
_NAMES = {
    "torch": (
        "2.13",
        "torch._C:DisableTorchFunctionSubclass",
        "torch._C:_are_functorch_transforms_active",
        "torch._C:_autograd._get_current_graph_task_keep_graph",
        "torch._C:_functorch.is_legacy_batchedtensor",
        "torch._C:_get_function_stack_at",
        "torch._C:_is_fwd_grad_enabled",
        "torch._C:_len_torch_function_stack",
        "torch._C:_pop_torch_function_stack",
        "torch._C:_push_on_torch_function_stack",
        "torch:_foreach_lerp_",
        "torch:Tensor._make_wrapper_subclass",
        "torch.compiler:_is_exporting_flag",
        "torch.nn.modules.module:_global_backward_hooks",
        "torch.nn.modules.module:_global_backward_pre_hooks",
        "torch.nn.modules.module:_global_forward_hooks",
        "torch.nn.modules.module:_global_forward_pre_hooks",
    ),
    "numba": (
        "0.68",
        "numba.core.base:BaseContext.call_internal_no_propagate",
        "numba.core.base:BaseContext.add_linking_libs",
        "numba.core.cgutils:get_item_pointer",
        "numba.core.cgutils:get_or_insert_function",
        "numba.core.cgutils:make_anonymous_struct",
        "numba.cpython.unsafe.numbers:trailing_zeros",
    ),
}


def check_names(library: str) -> None:
    known, *names = _NAMES[library]
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"pyg_sage_ext needs {name.replace(':', '.')}, which {library} "
                f"{sys.modules[library].__version__} does not have. Install "
                f"'{library}=={known}.*', or a newer pyg_sage_ext."
            ) from error
