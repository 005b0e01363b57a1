import torch
from hypothesis import given
from hypothesis import strategies as st

import teachers
from stillhouse.images.bank import Bank, to_bytes
from stillhouse.stand_ins.arbitrary import arbitrary_set, fused
from stillhouse.stand_ins.balancing import ClassSets
from stillhouse.stand_ins.relevance import own_share
from stillhouse.stand_ins.sampler import Sampler

CPU = torch.device("cpu")


def numbered(numbers):
    return torch.tensor(numbers, dtype=torch.uint8).view(-1, 1, 1, 1)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=80), st.integers(1, 9))
def test_every_class_that_has_images_gets_k_of_its_own_or_four_of_each_that_it_has(labels, k):
    sets = ClassSets(5, k)
    sets.offer(numbered(range(len(labels))), torch.tensor(labels))
    images, drawn = sets.draw()
    assert drawn.bincount(minlength=5).tolist() == [min(k, 4 * labels.count(label)) for label in range(5)]
    assert [labels[index] for index in images.flatten()] == drawn.tolist()
    assert len(images.unique()) == sum(min(labels.count(label), k) for label in range(5))


def test_a_short_class_is_topped_up_with_images_that_all_differ():
    sets, images = ClassSets(2, 8), fused(10, (3, 16, 16))
    sets.offer(images, torch.tensor([0] * 8 + [1] * 2))
    offered = sets.variations(fused(32, (3, 16, 16)))
    assert len(torch.cat([images, offered]).unique(dim=0)) == 42
    sets.offer(offered, torch.ones(32).long())
    assert sets.variations(offered) is None


def test_the_balanced_set_carries_the_teachers_labels(teacher):
    images, labels, counts = arbitrary_set(teacher, 600, 12, torch.empty(0), 16, lambda _: False)
    assert torch.equal(teacher.logits(images, 16).argmax(1), labels)
    assert counts.balanced == [12] * 4
    assert max(counts.projected) > 2 * min(counts.projected)


@given(st.integers(1, 12), st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_a_full_bank_keeps_the_newest_images(capacity, batches):
    bank, total = Bank(capacity, (1, 1, 1), CPU), 0
    for count in batches:
        bank.add(numbered(range(total, total + count)), torch.arange(total, total + count))
        total += count
    assert sorted(bank.images.flatten().tolist()) == list(range(total))[-capacity:]
    assert torch.equal(bank.images.flatten().long(), bank.labels)


def test_a_few_good_images_outweigh_many_irrelevant_ones(teacher):
    arbitrary = fused(256, (3, 16, 16))
    blank = to_bytes(torch.rand(2000, 3, 1, 1).expand(-1, -1, 16, 16))
    assert own_share(teacher, to_bytes(teachers.patterns(50, seed=5)[0]), arbitrary, 32) > 0.4
    assert own_share(teacher, blank, arbitrary, 32) < 0.1


def test_own_images_get_their_share_of_a_batch_however_few():
    arbitrary, own = (Bank.of(numbered([kind] * n), torch.zeros(n).long(), CPU) for kind, n in ((0, 5000), (1, 3)))
    images, _ = Sampler(arbitrary, Bank(1, (1, 1, 1), CPU), own, own_share=0.25).sample(32)
    assert images.sum() == 8
