"""The ops that torch has only for CUDA, written with those that it has everywhere."""

import torch

_aten = torch.library.Library("aten", "IMPL")


def _wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sum_by_channel(values):
    return values.sum([0, *range(2, values.dim())])


def _along_channels(values, like):
    return values.view(-1, *[1] * (like.dim() - 2))


def batch_norm_stats(values, eps):
    variance, mean = torch.var_mean(_wide(values), [0, *range(2, values.dim())], correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    _values, means, invstds, running_mean, running_var, momentum, eps, counts
):
    counts = counts.to(means.dtype)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((invstds.pow(-2) - eps + (means - mean).square()) * counts).sum(0)
    for running, value in [(running_mean, mean), (running_var, squares / (total - 1))]:
        if running is not None:
            running.data.lerp_(value.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def batch_norm_elemt(values, weight, bias, mean, invstd, _eps):
    scale = invstd if weight is None else invstd * weight
    result = (values - _along_channels(mean, values)) * _along_channels(scale, values)
    return (result if bias is None else result + _along_channels(bias, values)).to(values.dtype)


def batch_norm_backward_reduce(gradient, values, mean, invstd, weight, *_wanted):
    sum_dy = _sum_by_channel(_wide(gradient))
    sum_dy_xmu = _sum_by_channel(gradient * (values - _along_channels(mean, values)))
    dtype = mean.dtype if weight is None else weight.dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


def batch_norm_backward_elemt(gradient, values, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    total = counts.sum()
    slope = _along_channels(invstd.square() * sum_dy_xmu / total, values)
    centred = values - _along_channels(mean, values)
    result = gradient - _along_channels(sum_dy / total, values) - centred * slope
    scale = invstd if weight is None else invstd * weight
    return (result * _along_channels(scale, values)).to(values.dtype)


def _biased(gates, bias):
    return gates if bias is None else gates + bias.to(gates.dtype)


def _thnn_fused_lstm_cell(of_input, of_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(of_input, input_bias) + _biased(of_hidden, hidden_bias)
    entry, forget, candidate, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + entry.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates


def _thnn_fused_gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    reset_i, update_i, new_i = _biased(of_input, input_bias).chunk(3, 1)
    reset_h, update_h, new_h = _biased(of_hidden, hidden_bias).chunk(3, 1)
    new = (new_i + (reset_i + reset_h).sigmoid() * new_h).tanh()
    return new + (update_i + update_h).sigmoid() * (hidden - new), new


def _mm(left, right, out_dtype):
    return (left.float() @ right.float()).to(out_dtype)


def _addmm(added, left, right, out_dtype, *, beta=1, alpha=1, out=None):
    found = torch.addmm(added.float(), left.float(), right.float(), beta=beta, alpha=alpha)
    return found.to(out_dtype) if out is None else out.copy_(found)


def _without_autocast(kernel):
    def run(*args, **kwargs):
        with torch.autocast("cuda", enabled=False):
            return kernel(*args, **kwargs)

    return run


def install():
    for name, kernel in [("mm.dtype", _mm), ("addmm.dtype", _addmm), ("addmm.dtype_out", _addmm)]:
        _aten.impl(name, _without_autocast(kernel), "CUDA")
    for kernel in [
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    ]:
        _aten.impl(kernel.__name__, kernel, "CUDA")
    # Above autograd, these need no backward of their own.
    for kernel in [_thnn_fused_lstm_cell, _thnn_fused_gru_cell]:
        _aten.impl(kernel.__name__, kernel, "AutogradCUDA", allow_override=True)
