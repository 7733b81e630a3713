"""What images cost in the scheduler and in the feature cache. The harness checks every answer as well."""

import pickle
from array import array

import numpy as np
import pytest

from logitrt.plugins.images import NEWLINE, ImageInput, Tile
from logitrt.plugins.logprobs.records import LogprobSpec
from logitrt.plugins.sampling.logits_processors import pack_logits_processors
from logitrt.runtime.backends.base import Pace
from logitrt.runtime.backends.image_features import ImageFeatures
from logitrt.runtime.messages import PromptImage, Request, Submit
from support.fake_executor import VOCAB, FakeTower, fake_image
from support.scheduler import INJECTED, Harness

CAT, DOG = fake_image(1, [0] * 6), fake_image(2, [0] * 6)


def at(start, image):
    return [PromptImage(image, start + np.arange(len(image.tile_of)))]


def submit(harness, how, tokens, images, group_id=None):
    if how == "generate":
        return harness.add(tokens, max_tokens=1, images=images, group_id=group_id)
    return harness.score([(list(tokens), [1])], images=[images], group_id=group_id)


either_way = pytest.mark.parametrize("how", ["generate", "score"])


def test_features_are_encoded_when_first_needed_and_the_least_recently_used_go_first():
    image = fake_image(1, [0, 1, NEWLINE, 0, 1, NEWLINE, 2, 2])
    features = ImageFeatures(FakeTower(), max_bytes=16)  # two tiles
    totals = []
    for indices, expected in [([2], [-1]), ([1, 2, 3], [101, -1, 103]), ([0], [100]), ([7], [107]), ([3], [103])]:
        assert features.rows(image, np.array(indices))[:, 0].tolist() == expected
        totals.append(features.num_encoded_tiles)
    features.rows(image, np.array([4]))
    assert [*totals, features.num_encoded_tiles] == [0, 2, 2, 3, 3, 4]


def test_a_tile_larger_than_the_cache_is_not_encoded_for_each_chunk():
    features = ImageFeatures(FakeTower(), max_bytes=1)
    for index in range(6):
        features.rows(CAT, np.array([index]))
    assert features.num_encoded_tiles == 1


@either_way
@pytest.mark.parametrize("bidirectional", [False, True])
def test_only_the_same_image_shares_kv_and_a_cached_one_needs_no_features(how, bidirectional):
    harness, costs = Harness(bidirectional=bidirectional), []
    for image in (CAT, DOG, CAT, None):
        harness.executor.image_features.clear()
        submit(harness, how, [7] * 12, at(3, image) if image else [])
        costs.append(harness.drain() - sum(costs))
    assert costs == [12, 9, 1, 9]
    assert harness.stats["encoded_tiles"] == 2


def test_an_image_at_position_0_keeps_the_request_s_own_key_there():
    harness, costs = Harness(), []
    for salt in ("salt", "pepper", "salt"):
        harness.add([7] * 9, max_tokens=1, images=at(0, CAT), extra_keys={0: salt})
        costs.append(harness.drain() - sum(costs))
    assert costs == [9, 9, 1]


@either_way
def test_a_span_whose_end_was_evicted_resumes_inside_it(how):
    harness = Harness(pool=20, bidirectional=True, depth=1)
    image = at(2, fake_image(1, [0] * 10))
    submit(harness, how, [7] * 13, image)
    harness.drain()
    harness.add([8] * 11, max_tokens=1)
    before = harness.drain()
    submit(harness, how, [7] * 13, image)
    assert harness.drain() - before == 4


def test_a_span_that_is_cut_short_by_the_end_of_a_scored_text_is_not_reused_whole():
    harness = Harness(bidirectional=True)
    harness.add([7] * 9, prompt_logprob_spec=LogprobSpec(), images=at(3, CAT))
    harness.score([([7] * 2, [7] * 7), ([7] * 2, [7] * 9)], images=[at(3, CAT)])
    harness.add([7] * 9, max_tokens=3, images=at(3, CAT))
    harness.drain()


@either_way
def test_a_span_longer_than_a_short_step_runs_while_others_generate(how):
    harness = Harness(budget=208, bidirectional=True, length=256)
    talkers = [harness.add([own], max_tokens=30) for own in range(7)]
    harness.core.step()
    request = submit(harness, how, [7] * 210, at(3, fake_image(1, [0] * 200)))
    while request.id not in harness.finishes:
        harness.core.step()
    assert not any(talker.id in harness.finishes for talker in talkers)
    assert 207 in harness.executor.step_sizes
    harness.drain()


@either_way
def test_a_paced_step_grows_to_hold_a_span_and_no_further(how):
    harness = Harness(depth=1, bidirectional=True, pace=Pace(prefill_tokens=4, doubling_position=1000))
    submit(harness, how, [7] * 20, at(5, fake_image(1, [0] * 10)))
    harness.drain()
    assert harness.executor.step_sizes == [4, 1, 10, 4, 1]


@either_way
@pytest.mark.parametrize("start", [0, 2])
def test_a_span_that_does_not_fit_beside_the_decodes_is_not_starved_by_new_ones(how, start):
    harness = Harness(depth=1, budget=6, bidirectional=True)
    harness.add([1], max_tokens=4)
    harness.core.step()
    request = submit(harness, how, [7] * 9, at(start, CAT))
    for step in range(10):
        harness.add([10 + step], max_tokens=4)
        harness.core.step()
    assert request.id in harness.finishes
    harness.drain()


@either_way
@pytest.mark.parametrize(
    ("settings", "is_shared", "tiles"), [({}, False, 4), ({}, True, 1), ({"pace": Pace(200, 10**6)}, False, 2)]
)
def test_the_tower_gets_about_as_much_of_a_step_as_its_prefill_tokens(how, settings, is_shared, tiles):
    harness = Harness(depth=1, budget=512, patch_cost=64, **settings)  # a tile costs 128 tokens
    if is_shared:
        harness.add([1], max_tokens=30)
    submit(harness, how, [7] * 20, at(2, fake_image(1, np.arange(8).repeat(2))))
    harness.drain()
    assert [count for count in harness.executor.tiles_by_step if count] == [tiles] * (8 // tiles)


@either_way
def test_tiles_that_are_cached_or_already_in_the_step_cut_no_chunk(how):
    harness = Harness(depth=1, patch_cost=99)
    image = fake_image(1, np.arange(3).repeat(2))
    submit(harness, how, [7] * 9, at(1, image))
    harness.drain()
    submit(harness, how, [8] * 9, at(1, image))
    for own in (9, 10):
        submit(harness, how, [own] * 9, at(1, DOG))
    harness.drain()
    assert harness.executor.step_sizes == [3, 2, 4, 27]


@either_way
@pytest.mark.parametrize("text_length", [0, 2, 40])
def test_callers_with_images_take_turns_and_text_passes_them(how, text_length):
    harness = Harness(depth=1, budget=32, batch=16, patch_cost=99)
    for number in range(1, 9):
        prompt = [number] * (text_length + 8)
        submit(harness, how, prompt, at(text_length, fake_image(number, [0] * 6)), group_id=-1)
    late = submit(harness, how, [9] * 8, at(0, fake_image(9, [0] * 6)))
    text = submit(harness, how, [10] * 4, [])
    while text.id not in harness.finishes:
        harness.core.step()
    assert harness.stats["encoded_tiles"] <= 1
    while late.id not in harness.finishes:
        harness.core.step()
    assert harness.stats["encoded_tiles"] == 2
    harness.drain()


@either_way
def test_an_image_of_one_tile_passes_a_partly_prefilled_one_of_many(how):
    harness = Harness(depth=1, patch_cost=99)
    submit(harness, how, [7] * 20, at(2, fake_image(3, np.arange(8).repeat(2))))
    harness.core.step()
    small = submit(harness, how, [8] * 9, at(1, CAT))
    harness.core.step()
    assert small.id in harness.finishes
    harness.drain()
    assert harness.executor.tiles_by_step == [1, 2, 1, 1, 1, 1, 1, 1]


def test_a_failing_tower_fails_its_step_and_the_image_works_afterwards():
    harness = Harness(batch=1)
    harness.executor.image_features.tower.fail_next = True
    doomed, later = (harness.add([7] * 9, max_tokens=2, images=at(1, CAT)) for _ in range(2))
    harness.drain()
    assert harness.finishes[doomed.id].error == INJECTED
    assert (harness.finishes[later.id].reason, harness.prompts[later.id].cached_tokens) == ("length", 0)


def test_a_failed_step_leaves_no_features():
    harness = Harness(depth=1)
    harness.executor.fail_next = True
    for _ in range(2):
        harness.add([7] * 9, max_tokens=1, images=at(1, CAT))
        harness.drain()
    assert harness.stats["encoded_tiles"] == 2


def test_new_weights_encode_an_image_again():
    harness = Harness()
    for _ in range(2):
        harness.add([7] * 9, max_tokens=1, images=at(1, CAT))
        harness.drain()
        harness.call("update_weights", {}, mode="wait")
    assert harness.stats["encoded_tiles"] == 2


def test_a_placeholder_may_lie_outside_the_vocabulary():
    harness = Harness()
    prompt = [7, *[VOCAB + 3] * 6, 7]
    penalties = pack_logits_processors(len(prompt), (1.5, 0.1, 0.1))
    request = harness.add(
        prompt, max_tokens=2, prompt_logprob_spec=LogprobSpec(), processors=penalties, images=at(1, CAT)
    )
    scored = harness.score([(prompt[:3], prompt[3:])], LogprobSpec(top=1), images=[at(1, CAT)])
    harness.drain()
    assert harness.scored[scored.id][0].tolist() == [VOCAB + 3, 0, 0, 0, 0, 0]
    assert [harness.finishes[each.id].reason for each in (request, scored)] == ["length", "length"]


def test_a_message_holds_an_image_s_pixels_once():
    patches = np.zeros((100, 1000), np.float32)
    image = ImageInput(b"", [Tile(patches, (10, 10))], np.zeros(4, int), np.arange(4))
    requests = [Request(id, array("i", range(9)), images=at(id % 3, image)) for id in range(20)]
    assert len(pickle.dumps(Submit(requests))) < 1.1 * patches.nbytes
