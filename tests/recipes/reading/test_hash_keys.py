"""Saved tables depend on these keys. No release may change them."""

import pytest
import torch

import megatron_dynemb as de

# The digests are what `printf %s ID | b2sum -l 64` prints.
DIGESTS = {
    "": "e4a6a0577479b2b4",
    "abc": "d8bb14d833d59559",
    "007": "492a8021fcec81bd",
    "B00005N7P0": "0138c7a4e35943ff",
    "Amélie": "32dc7aff9beff177",
    "商品": "7a79b0f4630b0b88",
    "9223372036854775808": "8a409a020de86cc2",
}


def test_keys_are_blake2b_of_utf8():
    keys = de.hash_keys(iter(DIGESTS))
    assert keys.dtype == torch.int64
    assert [key.to_bytes(8, "little", signed=True).hex() for key in keys.tolist()] == list(
        DIGESTS.values()
    )


def test_an_int64_keeps_its_value_in_one_spelling_only():
    numbers = [0, 7, -7, 2**53 + 1, 2**63 - 1, -(2**63)]
    assert de.hash_keys(map(str, numbers)).tolist() == numbers
    others = ["07", "+7", " 7", "7\n", "7.0", "7_0", "\u0667", "-0", str(-(2**63) - 1), "9" * 5000]
    assert (de.hash_keys(others).abs() > 2**32).all()


def test_no_ids():
    assert de.hash_keys([]).shape == (0,)


@pytest.mark.parametrize("ids", ["abc", b"abc", [1.0], [None], [b"abc"]])
def test_what_is_not_many_strings_is_refused(ids):
    with pytest.raises(TypeError, match="hash_keys takes"):
        de.hash_keys(ids)
