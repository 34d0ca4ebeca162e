import pytest

from lendstream._util.threads import one_thread
from tests.models.credit.loans import applicants, lend, train


@pytest.fixture(autouse=True)
def as_in_training():
    with one_thread():
        yield


@pytest.fixture(scope="session")
def loan_history(tmp_path_factory):
    return lend(tmp_path_factory.mktemp("loans"), applicants(4000))


@pytest.fixture(scope="session")
def msis_bundle(loan_history, tmp_path_factory):
    words = {
        "reason_labels": {"housing": "home ownership"},
        "reason_texts": {"income": "Income too low for the amount"},
    }
    return train(loan_history, tmp_path_factory.mktemp("msis"), **words)


@pytest.fixture(scope="session")
def xgboost_bundle(loan_history, tmp_path_factory):
    return train(loan_history, tmp_path_factory.mktemp("xgboost"), model="xgboost")


@pytest.fixture(scope="session")
def scorecard_bundle(loan_history, tmp_path_factory):
    return train(loan_history, tmp_path_factory.mktemp("scorecard"), model="scorecard")


@pytest.fixture(params=["msis", "scorecard", "xgboost"])
def any_bundle(request):
    return request.getfixturevalue(f"{request.param}_bundle")


@pytest.fixture(scope="session")
def newcomers():
    return applicants(3000, seed=1)
