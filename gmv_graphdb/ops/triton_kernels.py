"""The GPU kernels of the Triton backend. They trust their indices.

A key is two int64 words. The first argument of a kernel is the number of items that it processes.
"""

# mypy: ignore-errors
# Triton reads the annotations of a kernel's parameters, so only constants have them.

import triton
import triton.language as tl

from gmv_graphdb.ops import torch_hashing, torch_row_cache

_M0, _M1, _M2, _M3 = map(tl.constexpr, torch_hashing.MULTIPLIERS)
_BUCKET_SIZE = tl.constexpr(torch_row_cache.BUCKET_SIZE)


def _compile_kernel(function):
    """Keeps Triton from compiling `function` again for counts that are 1 or a multiple of 16."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return triton.jit(
        function, do_not_specialize=[n for n in names if n.endswith(("count", "_word", "start"))]
    )


@triton.jit
def _get_block(count, BLOCK: tl.constexpr):
    items = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return items, items < count


@triton.jit
def _mix(word, MULTIPLIER: tl.constexpr):
    word = (word ^ (word >> 32 & 0xFFFFFFFF)) * MULTIPLIER
    word = (word ^ (word >> 29 & 0x7FFFFFFFF)) * MULTIPLIER
    return word ^ (word >> 32 & 0xFFFFFFFF)


@triton.jit
def _absorb(a, b, c, d):
    """Equals `torch_hashing.absorb`."""
    a = a * _M0 + c
    b = b * _M1 + d
    a ^= _mix(b + 1, _M0)
    b ^= _mix(a + 2, _M1)
    a ^= _mix(b + 3, _M2)
    b ^= _mix(a + 4, _M3)
    return a, b


@triton.jit
def _load_keys(keys, rows, mask):
    return tl.load(keys + 2 * rows, mask, 0), tl.load(keys + 2 * rows + 1, mask, 0)


@triton.jit
def _store_keys(keys, rows, a, b, mask):
    tl.store(keys + 2 * rows, a, mask)
    tl.store(keys + 2 * rows + 1, b, mask)


@triton.jit
def _append_items(counter, mask):
    """Returns a distinct offset for each lane of `mask`, with one atomic operation for the block."""
    flags = mask.to(tl.int32)
    return tl.atomic_add(counter, tl.sum(flags, 0), sem="relaxed") + tl.cumsum(flags, 0) - 1


@triton.jit
def _claim_slots(slots, offsets, values, mask):
    """Writes `values` into the slots that hold -1, and returns what each slot held."""
    # `atomic_cas` takes no mask, so the other lanes compare a slot with a value that none holds.
    expected = tl.where(mask, -1, -2).to(tl.int32)
    return tl.atomic_cas(slots + offsets, expected, values.to(tl.int32), sem="relaxed")


@_compile_kernel
def hash_words(count, words, keys, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    rows, mask = _get_block(count, BLOCK)
    a = tl.full([BLOCK], 1, tl.int64)
    b = tl.full([BLOCK], 2, tl.int64)
    for column in range(0, WIDTH, 2):
        first = tl.load(words + rows * WIDTH + column, mask, 0)
        # An odd row's last word is paired with itself.
        second = tl.load(words + rows * WIDTH + tl.minimum(column + 1, WIDTH - 1), mask, 0)
        a, b = _absorb(a, b, first.to(tl.int64), second.to(tl.int64))
    _store_keys(keys, rows, a, b, mask)


@_compile_kernel
def combine_keys(count, first, second, keys, BLOCK: tl.constexpr):
    """`first` may be None, and `keys` may be `second`."""
    rows, mask = _get_block(count, BLOCK)
    a = tl.full([BLOCK], 3, tl.int64)
    b = tl.full([BLOCK], 4, tl.int64)
    if first is not None:
        a, b = _load_keys(first, rows, mask)
    c, d = _load_keys(second, rows, mask)
    a, b = _absorb(a, b, c, d)
    _store_keys(keys, rows, a, b, mask)


@_compile_kernel
def sum_message_keys(count, edges, targets, sender_keys, senders, edge_keys, sums, BLOCK: tl.constexpr):
    """Wrapping sums are exact in any order. `senders` and `edge_keys` may be None."""
    items, mask = _get_block(count, BLOCK)
    edge = tl.load(edges + items, mask, 0)
    sender = edge
    if senders is not None:
        sender = tl.load(senders + edge, mask, 0)
    a, b = _load_keys(sender_keys, sender, mask)
    if edge_keys is not None:
        c, d = _load_keys(edge_keys, edge, mask)
        a, b = _absorb(c, d, a, b)
    target = tl.load(targets + items, mask, 0)
    tl.atomic_add(sums + 2 * target, a, mask, sem="relaxed")
    tl.atomic_add(sums + 2 * target + 1, b, mask, sem="relaxed")


@_compile_kernel
def deduplicate_keys(
    count, keys, slots, slot_count, representatives, classes, first_indices, BLOCK: tl.constexpr
):
    """The first row to claim a key's slot represents it, and gets a class.

    `slots` is filled with -1. Its extra last element ends as the number of classes minus one.
    """
    rows, mask = _get_block(count, BLOCK)
    a, b = _load_keys(keys, rows, mask)
    slot = a & (slot_count - 1)
    representative = rows
    is_pending = mask
    while tl.max(is_pending.to(tl.int32), 0) > 0:
        # Most rows find their key present, and a load does not contend as an atomic operation does.
        owner = tl.load(slots + slot, is_pending, 0, volatile=True)
        is_empty = is_pending & (owner < 0)
        if tl.max(is_empty.to(tl.int32), 0) > 0:
            previous = _claim_slots(slots, tl.where(is_empty, slot, rows & (slot_count - 1)), rows, is_empty)
            owner = tl.where(is_empty, tl.where(previous < 0, rows.to(tl.int32), previous), owner)
        c, d = _load_keys(keys, owner.to(tl.int64), is_pending)
        is_match = is_pending & (a == c) & (b == d)
        representative = tl.where(is_match, owner.to(tl.int64), representative)
        is_pending = is_pending & ~is_match
        slot = (slot + 1) & (slot_count - 1)
    is_first = mask & (representative == rows)
    new_class = _append_items(slots + slot_count, is_first) + 1
    tl.store(representatives + rows, representative, mask)
    tl.store(classes + rows, new_class, is_first)
    tl.store(first_indices + new_class, rows, is_first)


@_compile_kernel
def count_edges(count, ptr, targets, degrees, BLOCK: tl.constexpr):
    """Writes 0, and then the degree of each of the ``count - 1`` targets."""
    items, mask = _get_block(count, BLOCK)
    is_target = mask & (items > 0)
    target = tl.load(targets + items - 1, is_target, 0)
    tl.store(
        degrees + items, tl.load(ptr + target + 1, is_target, 0) - tl.load(ptr + target, is_target, 0), mask
    )


@_compile_kernel
def select_edges(count, ptr, edges, targets, target_count, new_ptr, selected, offsets, BLOCK: tl.constexpr):
    items, mask = _get_block(count, BLOCK)
    # A binary search for each edge's target, so that a hub does not hold up its block.
    low = tl.zeros([BLOCK], tl.int64)
    size = target_count
    while size > 1:
        half = size // 2
        low = tl.where(tl.load(new_ptr + low + half) <= items, low + half, low)
        size -= half
    start = tl.load(ptr + tl.load(targets + low))
    tl.store(selected + items, tl.load(edges + start + items - tl.load(new_ptr + low), mask, 0), mask)
    tl.store(offsets + items, low, mask)


@_compile_kernel
def sum_messages(
    count,
    targets,
    counts,
    left,
    left_indices,
    right,
    right_indices,
    sums,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    RIGHT_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """FORM is a `MessageForm`. `counts` and the indices may be None."""
    edges, mask = _get_block(count, BLOCK)
    left_rows = edges
    if left_indices is not None:
        left_rows = tl.load(left_indices + edges, mask, 0)
    right_rows = edges
    if right_indices is not None:
        right_rows = tl.load(right_indices + edges, mask, 0)
    target = tl.load(targets + edges, mask, 0)
    for first_column in range(0, WIDTH, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        tile = mask[:, None] & (columns < WIDTH)
        messages = tl.load(left + left_rows[:, None] * WIDTH + columns, tile, 0).to(sums.dtype.element_ty)
        if FORM != 0:
            right_columns = columns // (WIDTH // RIGHT_WIDTH)
            others = tl.load(right + right_rows[:, None] * RIGHT_WIDTH + right_columns, tile, 0)
            others = others.to(sums.dtype.element_ty)
            messages = messages * others if FORM == 3 else messages + others
        if FORM == 2:
            messages = tl.where(messages < 0, 0, messages)  # keeps NaN
        if counts is not None:
            messages *= tl.load(counts + edges, mask, 0).to(sums.dtype.element_ty)[:, None]
        tl.atomic_add(sums + target[:, None] * WIDTH + columns, messages, tile, sem="relaxed")


@_compile_kernel
def look_up_rows(
    count,
    keys,
    rows,
    first_word,
    second_word,
    slots,
    bucket_count,
    entry_keys,
    use_counts,
    entries,
    missing,
    counter,
    BLOCK: tl.constexpr,
):
    items, mask = _get_block(count, BLOCK)
    a, b = _load_keys(keys, tl.load(rows + items, mask, 0), mask)
    a += first_word
    b += second_word
    ways = (a & (bucket_count - 1))[:, None] * _BUCKET_SIZE + tl.arange(0, _BUCKET_SIZE)[None, :]
    candidates = tl.load(slots + ways).to(tl.int64)
    c, d = _load_keys(entry_keys, candidates, candidates >= 0)
    entry = tl.max(tl.where((c == a[:, None]) & (d == b[:, None]), candidates, -1), 1)
    tl.atomic_add(use_counts + entry, 1, mask & (entry >= 0), sem="relaxed")
    tl.store(entries + items, entry, mask)
    is_missing = mask & (entry < 0)
    tl.store(missing + _append_items(counter, is_missing), items, is_missing)


@_compile_kernel
def index_entries(
    count, keys, rows, first_word, second_word, start, entry_keys, slots, bucket_count, BLOCK: tl.constexpr
):
    """Makes `count` entries from `start` findable. If `keys` is not None, it first writes their keys."""
    items, mask = _get_block(count, BLOCK)
    if keys is not None:
        a, b = _load_keys(keys, tl.load(rows + items, mask, 0), mask)
        a += first_word
        _store_keys(entry_keys, start + items, a, b + second_word, mask)
    else:
        a, b = _load_keys(entry_keys, start + items, mask)
    first_way = (tl.where(mask, a, items) & (bucket_count - 1)) * _BUCKET_SIZE
    for way in tl.static_range(_BUCKET_SIZE):
        previous = _claim_slots(slots, first_way + way, start + items, mask)
        mask = mask & (previous >= 0)


@_compile_kernel
def sum_checksums(count, spans, sums, WORDS: tl.constexpr, BLOCK: tl.constexpr):
    """Each program adds the checksum of one span, which is an address and at most WORDS 32-bit words."""
    span = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, WORDS)
    address = tl.load(spans + 2 * span).to(tl.pointer_type(tl.int32))
    words = tl.load(address + offsets, offsets < tl.load(spans + 2 * span + 1), 0).to(tl.int64)
    salted = (span * WORDS + offsets << 32) + (words & 0xFFFFFFFF)
    tl.atomic_add(sums, tl.sum(_mix(salted, _M0), 0), sem="relaxed")
