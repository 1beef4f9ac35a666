import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from noria.generation.text import TextStream, token_bytes


@pytest.mark.parametrize("lead", range(48, 54))
def test_characters_that_are_spelt_in_byte_tokens(lead):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    inner = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer, text = PreTrainedTokenizerFast(tokenizer_object=inner), "a" * lead + "龘靐齉" * 30
    ids = tokenizer(text).input_ids
    for before in (0, lead + 12):
        stream = TextStream(tokenizer, ids[:before])
        said = "".join(map(stream.add, ids[before:])) + stream.finish()
        assert said == text[before and lead + 4 :]
    assert b"".join(token_bytes(tokenizer, token) for token in ids) == text.encode()
