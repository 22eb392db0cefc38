"""Tokens, and the bounded assignment of columns to feature values."""

import numpy as np

from adbandit.policies.vocabulary import Vocabulary, hash_feature, tokenize_contexts


def count_contexts(vocabulary, contexts, max_values):
    tokens, names = tokenize_contexts(contexts)
    vocabulary.count_tokens(tokens, np.ones(len(contexts)), names)
    return vocabulary.assign_columns(vocabulary.features, max_values)


def create_vocabulary(*features):
    vocabulary = Vocabulary(min_frequency=1)
    vocabulary.assign_columns(features, 0)
    return vocabulary


def list_texts(vocabulary, feature):
    return [value for _, value, _ in vocabulary.list_values(feature)]


def test_token_is_the_24_bit_blake2b_digest():
    assert hash_feature("country", "us") == 0x3D97F1  # printf 'country\\0us' | b2sum -l 24


def test_unique_values_do_not_evict_frequent_values_or_grow_the_state():
    vocabulary, state_sizes = create_vocabulary("page", "country"), []
    for start in range(0, 20_000, 2000):
        numbers = range(start, start + 2000)
        contexts = [{"page": [f"{n:05}"], "country": [f"c{n % 7}"]} for n in numbers]
        count_contexts(vocabulary, contexts, max_values=20)
        state_sizes.append(len(vocabulary.get_state()["vocabulary"]))
    assert sorted(list_texts(vocabulary, 1)) == [f"c{n}" for n in range(7)]
    assert vocabulary.column_count == 22
    assert max(state_sizes) == state_sizes[0]


def test_value_that_becomes_frequent_replaces_the_rarest_one():
    vocabulary = create_vocabulary("topic")
    count_contexts(vocabulary, [{"topic": ["a"]}] * 50 + [{"topic": ["b"]}] * 5, max_values=2)
    [(column_of_a, _, _), _] = vocabulary.list_values(0)
    count_contexts(vocabulary, [{"topic": ["c"]}] * 6, max_values=2)
    assert list_texts(vocabulary, 0) == ["a", "b"]

    sources = count_contexts(vocabulary, [{"topic": ["c"]}] * 6, max_values=2)
    assert list_texts(vocabulary, 0) == ["a", "c"]
    assert [sources[column] for column, _, _ in vocabulary.list_values(0)] == [column_of_a, -1]


def test_padding_and_unlisted_features_have_no_column():
    vocabulary, contexts = create_vocabulary("topic"), [{"topic": ["a"], "other": ["a"]}, {}]
    count_contexts(vocabulary, contexts, max_values=9)
    assert vocabulary.find_columns(tokenize_contexts(contexts)[0]).tolist() == [[1, -1], [-1, -1]]
