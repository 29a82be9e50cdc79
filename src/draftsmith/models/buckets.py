"""The few sizes that a GPU's tensors are padded to. Each new shape costs a CUDA graph capture, or a kernel's set-up."""


def batch_size_bucket(rows: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    return _round_up(rows, max(1, 2 ** rows.bit_length() // 4))


def kv_len_bucket(span: int) -> int:
    """The next multiple of 128, or for a long span of about an eighth of it."""
    return _round_up(span, max(128, 2 ** span.bit_length() // 16))


def length_bucket(length: int) -> int:
    """For a prefill or a training batch, where padding costs a whole pass: 32, 64, and then as `span_bucket`."""
    return _round_up(length, 32) if length <= 64 else kv_len_bucket(length)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
