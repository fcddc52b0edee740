"""The names of shared blocks, on vLLM's own requests and with no engine."""

import torch
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from kvferry.vllm.scheduler.prompts import digest_of, name_of
from vllm import SamplingParams

LENGTH = 40


def request(tokens=range(LENGTH), **fields):
    return Request("r", list(tokens), SamplingParams(max_tokens=1), None, **fields)


def images(*names):
    places = (PlaceholderRange(10, 8), PlaceholderRange(25, 8))
    found = zip(names, places, strict=False)
    return {"mm_features": [MultiModalFeatureSpec(None, "image", *one) for one in found]}


def agree(one, other, lookahead=0):
    """For how many positions the two requests have the same name."""
    ends = range(LENGTH - lookahead + 1)
    same = (e for e in ends if name_of(one, 0, e, lookahead) == name_of(other, 0, e, lookahead))
    return max(same, default=0)


def test_media_part_prompts_from_their_first_token():
    both = request(**images("a", "b"))
    assert agree(both, request(**images("a", "b"))) == LENGTH
    assert agree(both, request(**images("a", "c"))) == agree(both, request(**images("a"))) == 25
    assert agree(both, request(**images("c", "b"))) == agree(both, request()) == 10
    assert agree(both, request(**images("a", "c")), lookahead=2) == 23


def test_a_name_is_the_same_whole_and_in_parts():
    both = request(**images("a", "b"))
    parts = [name_of(both, start, start + 3, 1).token_ids.tolist() for start in range(0, 39, 3)]
    assert [one for part in parts for one in part] == name_of(both, 0, 39, 1).token_ids.tolist()


def test_a_drafters_first_tokens_are_part_of_the_name():
    assert agree(request(), request([7, *range(1, LENGTH)]), lookahead=1) == 0


def test_prompt_embeddings_and_their_places_are_part_of_the_name():
    def embedded(value, token_at=0):
        mask = [at == token_at for at in range(LENGTH)]
        embeds = torch.full((LENGTH, 4), value)
        return request([0] * LENGTH, prompt_embeds=embeds, prompt_is_token_ids=mask)

    assert agree(embedded(1.0), embedded(1.0)) == LENGTH
    assert agree(embedded(1.0), embedded(2.0)) == 1
    assert agree(embedded(1.0), embedded(1.0, 5)) == 0
    assert digest_of(embedded(1.0), LENGTH) != digest_of(embedded(1.0, 5), LENGTH)


def test_a_prompt_is_shared_under_the_name_that_its_ticket_has():
    one = request(cache_salt="mine", **images("a"))
    shared = name_of(one, 0, 32)
    assert shared.token_ids.digest(32, shared.context) == digest_of(one, 32).token_ids
