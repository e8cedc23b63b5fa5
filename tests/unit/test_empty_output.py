import pytest

from slurm_fraction.usage.empty_output import file_name

JOB = {"JobID": "12", "ArrayJobID": "10", "ArrayTaskID": "37", "Name": "100%x", "UserName": "ada"}


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("train.log", "train.log"),
        ("%x-%u.%s", "100%x-ada.batch"),
        ("%A_%4a.%j.%b.%t", "10_0037.12.7.0"),
        ("50%%-%q", "50%-%q"),
        ("\\%x.log", "%x.log"),
    ],
)
def test_a_filename_pattern(pattern, name):
    assert file_name(pattern, JOB) == name
