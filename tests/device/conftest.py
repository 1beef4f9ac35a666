import pytest

from noria.streaming.expert_cache import ExpertCache
from noria.streaming.store import TileStore
from tests.simulated import poison


@pytest.fixture(autouse=True)
def poisoned_host_ring(monkeypatch):
    """A slot that is given back is spoilt at once, as the next read might spoil it."""
    give_back = TileStore.give_back

    def poison_and_give_back(store, slots):
        for slot in slots:
            poison(store.ring_address + slot, 4096)
        give_back(store, slots)

    monkeypatch.setattr(TileStore, "give_back", poison_and_give_back)
    claim = ExpertCache._read

    def poison_and_read(cache, tile, slot):
        poison(cache.slot_address(slot), 4096)
        claim(cache, tile, slot)

    monkeypatch.setattr(ExpertCache, "_read", poison_and_read)
