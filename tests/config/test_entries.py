import copy
import pickle

import pytest
import schema

import nni_compress as nc
from tests.support import default, mlp, sgd, traces_of_pruning

LINEAR = {"op_types": ["Linear"]}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (LINEAR | {"sparsity": 50}, r"'sparsity' is 50, .*did you mean 0.5\?"),
        (LINEAR | {"sparsity": "80%"}, r"did you mean 0.8\?"),
        (LINEAR | {"sparsity": -0.1}, "from 0 to 1"),
        (LINEAR | {"sparsity": True}, "from 0 to 1"),
        (LINEAR | {"sparsity": float("nan")}, "from 0 to 1"),
        (LINEAR | {"sparcity": 0.5}, "'sparcity'.*did you mean 'sparsity'"),
        (LINEAR, "'sparsity' is missing"),
        ({"sparsity": 0.5}, "selects nothing"),
        ({"op_names": [], "sparsity": 0.5}, "one or more names"),
        ({"op_names": [0], "sparsity": 0.5}, "written as text"),
        (LINEAR | {"final_sparsity": 0.5}, "belongs to AGPPruner"),
        (LINEAR | {"exclude": "false"}, "true or false"),
        (LINEAR | {"pattern": 124}, "put it in quotes"),
        (LINEAR | {"pattern": "4:2"}, "0 < N < M"),
        (LINEAR | {"pattern": "2:4", "sparsity": 0.8}, "cuts 0.5"),
        (LINEAR | {"pattern": "2:4", "block_shape": [1, 4]}, "keep one"),
        (LINEAR | {"sparsity": 0.5, "block_shape": [0, 4]}, "above 0"),
        (LINEAR | {"sparsity": 0.5, "zeros_per_block": 2}, "no 'block_shape'"),
        (LINEAR | {"sparsity": 0.5, "block_shape": [1, 4], "zeros_per_block": 5}, "only 4"),
        ("fc1", "a mapping"),
    ],
)
def test_a_wrong_entry_is_named_with_its_remedy(entry, message):
    model = mlp()
    with pytest.raises(nc.ConfigError, match=rf"config_list\[1\].*{message}"):
        nc.LevelPruner(model, [*default(0.5), entry])
    assert traces_of_pruning(model) == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sparsity": 0.5, "end_epoch": 3}, "calls it 'final_sparsity'"),
        ({"end_epoch": 3}, "'final_sparsity' is missing"),
        ({"final_sparsity": 0.5}, "'end_epoch' is missing"),
        ({"final_sparsity": 0.5, "start_epoch": 1, "end_step": 9}, "mixes epochs and steps"),
        ({"final_sparsity": 0.5, "start_epoch": 5, "end_epoch": 2}, "before 'start_epoch'"),
        ({"final_sparsity": 0.5, "initial_sparsity": 0.6, "end_epoch": 2}, "above"),
        ({"final_sparsity": 0.5, "end_epoch": 2, "frequency": 0}, "at least 1"),
        ({"final_sparsity": 0.5, "end_epoch": 2.5}, "whole number"),
    ],
)
def test_a_wrong_schedule_is_named_with_its_remedy(keys, message):
    with pytest.raises(nc.ConfigError, match=rf"config_list\[0\].*{message}"):
        nc.AGPPruner(mlp(), [LINEAR | keys], None)


@pytest.mark.parametrize("config_list", [[], None, LINEAR, "default"])
def test_a_config_list_is_a_list(config_list):
    with pytest.raises(nc.ConfigError, match="list of one or more entries"):
        nc.LevelPruner(mlp(), config_list)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": "adam"}, "a torch optimizer"),
        ({"optimizer": sgd(mlp())}, "none of this model's parameters"),
        ({"dependency_aware": True}, "needs a dummy_input"),
        ({"dummy_input": (1, 8)}, "must be a tensor"),
        ({"round_to": 8}, "doesn't cut filters"),
        ({"global_srot": True}, "did you mean 'global_sort'"),
        ({"statistics_batch_num": 0}, "at least 1"),
    ],
)
def test_a_wrong_argument_is_refused(arguments, message):
    with pytest.raises(nc.ConfigError, match=message):
        nc.LevelPruner(mlp(), default(0.5), **arguments)


def test_the_users_config_is_left_alone():
    config = [LINEAR | {"final_sparsity": 0.5, "end_epoch": 1}]
    before = copy.deepcopy(config)
    nc.AGPPruner(mlp(), config, None).compress()
    assert config == before


def test_the_error_is_what_older_code_catches_and_crosses_processes():
    error = pickle.loads(pickle.dumps(nc.ConfigError("a {message}")))
    assert isinstance(error, schema.SchemaError)
    assert isinstance(error, ValueError)
    assert str(error) == "a {message}"


@pytest.mark.parametrize(
    ("entry", "path"),
    [
        ({"op_names": ["fc1"], "sparsity": 80}, ("config_list", 1, "sparsity")),
        ({"op_names": ["fc1"], "sparsety": 0.5}, ("config_list", 1, "sparsety")),
        ({"op_names": ["fc9"], "sparsity": 0.5}, ("config_list", 1, "op_names")),
        ({"op_names": ["fc1"]}, ("config_list", 1, "sparsity")),
        ("fc1", ("config_list", 1)),
    ],
)
def test_an_error_has_the_path_of_its_key_and_keeps_it_in_a_pickle(entry, path):
    with pytest.raises(nc.ConfigError) as caught:
        nc.LevelPruner(mlp(), [{"op_names": ["fc2"], "sparsity": 0.5}, entry])
    assert caught.value.path == path
    assert pickle.loads(pickle.dumps(caught.value)).path == path
