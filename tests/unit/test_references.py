"""Which sources rely on the number of their own folder."""

import pytest

from dev.staging import spec_with, tree_of
from tests.support.examining import write
from triton_operator.formats.layout import arrange
from triton_operator.limits import Limits

CLASS = "class TritonPythonModel: pass\n"
RELY = [
    {"1/model.py": "open('/models/m/1/weights')"},
    {"1/model.py": "load('/models/m/1')"},
    {"1/model.py": "load(f'{repository}/1/weights')"},
    {"1/model.py": "load(os.path.join(args['model_repository'], '1', 'weights'))"},
    {"1/model.py": "load(Path(repository) / '1')"},
    {"1/model.py": "load(repository + '/1')"},
    {"1/model.py": "load('%s/1/' % repository)"},
    {"1/model.py": "load(here + '/../1/weights')"},
    {"1/model.py": "assert args['model_version'] == '1'"},
    {"1/model.py": "assert int(args['model_version']) == 1"},
    {"1/model.py": "folder = f'{args[\"model_repository\"]}/1'"},
    {"1/model.py": "folder = f'/models/{args[\"model_name\"]}/1'"},
    {"1/model.py": "open('/'.join([here, '1', 'weights']))"},
    {"1/model.py": "open(here + '/' + '1' + '/weights')"},
    {"1/model.py": "V = '1'; open(os.path.join(here, V, 'weights'))"},
    {"1/model.py": "self.version = 1; open(here / str(self.version))"},
    {"1/helper.py": "print 'Python 2' , '/models/m/1/weights'"},
    {"1/settings.json": '{"weights": "/models/m/1/weights"}'},
    {"settings.yaml": "\ufeffweights: 1/weights\r\n"},
    {"config.pbtxt": 'parameters { key: "w" value { string_value: "$$TRITON_MODEL_DIRECTORY/1/weights" } }'},
    {"config.pbtxt": 'output { name: "y" label_filename: "1/weights" }'},
    {"config.pbtxt": "version_policy { specific { versions: 1 } }"},
]
DO_NOT = [
    {"1/model.py": "# /models/m/1/weights\n'''/models/m/1/weights'''"},
    {"1/model.py": "os.environ['CUDA_VISIBLE_DEVICES'] = '1'; scale = '1/255'; print(f'{done}/1')"},
    {"1/model.py": "open('/models/other/1/weights'), open('/models/m/10/weights'), open('/models/mm/1/x')"},
    {"1/model.py": "get('https://example.com/m/1/weights')"},
    {"1/model.py": "load(os.path.join(args['model_repository'], args['model_version']))"},
    {"1/model.py": "count = 1; mean = total / count + total / 1; text = ', '.join(['a', '1'])"},
    {"1/vocab.txt": "/1\n1/\n1/2\n"},
    {"config.pbtxt": "version_policy { specific { versions: [1, 2] } }"},
]


@pytest.mark.parametrize("files", RELY + DO_NOT, ids=str)
def test_a_source_keeps_its_number_only_if_it_names_it(tmp_path, files):
    source = {"1/weights": "w"} | files | {"1/model.py": CLASS + files.get("1/model.py", "")}
    layout = arrange(tree_of(write(tmp_path, source)), "m", spec_with(), Limits())
    assert bool(layout.keeps_numbers) == (files in RELY)


@pytest.mark.parametrize(
    ("path", "spec", "keeps"),
    [
        ("/models/m/1/weights", {}, True),
        ("/models/m/1/weights", {"version": 3}, False),
        ("/runs/m/1", {}, False),
    ],
)
def test_loose_files_keep_the_number_1_only_for_a_path_to_one_of_them(tmp_path, path, spec, keeps):
    source = {"model.py": CLASS, "weights": "w", "train.json": f'{{"path": "{path}"}}'}
    layout = arrange(tree_of(write(tmp_path, source)), "m", spec_with(**spec), Limits())
    assert bool(layout.keeps_numbers) == keeps
