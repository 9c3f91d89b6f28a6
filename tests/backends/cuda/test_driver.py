"""The driver's description of a card and its error paths, against a mock of NVIDIA's bindings."""

import enum
from unittest import mock

import numpy as np
import pytest

import jitnet as jn
from jitnet.backends.cuda.backend import CudaBackend
from jitnet.backends.cuda.runtime import driver, packages
from jitnet.eager.jit.explain import plans_of
from jitnet.runtime.plan import Plan

Status = enum.IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED": 901})
SUCCESS = Status.CUDA_SUCCESS


class Bindings(mock.MagicMock):
    """Every call of the driver succeeds."""

    def _get_child_mock(self, **options):
        return mock.MagicMock(**options, return_value=(SUCCESS, 1))


@pytest.fixture
def api(monkeypatch):
    api = Bindings(CUDA_VERSION=12090)
    api.cuDriverGetVersion.return_value = SUCCESS, 12080
    monkeypatch.setattr(packages, "binding", lambda name: api)
    monkeypatch.setattr(packages, "fingerprint", lambda: "release 12.9, V12.9.86")
    monkeypatch.setattr(driver, "_driver", driver._driver.__wrapped__)
    return api


@pytest.mark.parametrize(("sm_count", "kilobytes"), [(114, 227), (16, 120)])
def test_schedules_follow_the_limits_that_the_card_reports(api, sm_count, kilobytes):
    reported = {
        "COMPUTE_CAPABILITY_MAJOR": 9,
        "COMPUTE_CAPABILITY_MINOR": 0,
        "MULTIPROCESSOR_COUNT": sm_count,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": kilobytes << 10,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": kilobytes + 1 << 10,
    }
    for name, value in reported.items():
        setattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}", value)
    api.cuDeviceGetAttribute.side_effect = lambda value, _: (SUCCESS, value)
    [plan] = plans_of(lambda x: x @ x, np.zeros((4096, 4096), "float16"))
    [persistent] = Plan(plan.graph, CudaBackend(driver.Driver(0).target)).kernels
    assert persistent.blocks.value == sm_count
    assert kilobytes // 2 < persistent.shared_bytes >> 10 <= kilobytes


def test_a_failed_capture_raises_the_drivers_error(api):
    api.cuStreamEndCapture.return_value = Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None
    with pytest.raises(jn.DeviceError, match="CAPTURE_INVALIDATED"):
        driver.Driver(0).capture(lambda: None)
    api.cuGraphDestroy.assert_not_called()


def test_an_error_during_a_capture_ends_it_and_frees_its_graph(api):
    with pytest.raises(ZeroDivisionError):
        driver.Driver(0).capture(lambda: 1 / 0)
    api.cuGraphDestroy.assert_called_once()


@pytest.mark.parametrize(("bindings", "ptxas"), [(13000, "12.9"), (12090, "13.0")])
def test_a_driver_older_than_the_packages_gets_advice(api, monkeypatch, bindings, ptxas):
    api.CUDA_VERSION = bindings
    monkeypatch.setattr(packages, "fingerprint", lambda: f"release {ptxas}")
    with pytest.raises(jn.DeviceError, match=r"CUDA 12\.8, but .* CUDA 13: .*580.*\[cuda12\]"):
        driver.count()


def test_a_driver_without_context_events_fences_on_the_host(api):
    api.cuDriverGetVersion.return_value = SUCCESS, 12020
    with driver.Driver(0).fenced():
        api.cuCtxSynchronize.assert_called_once()
    api.cuStreamSynchronize.assert_called_once()
    assert not api.cuCtxRecordEvent.called and not api.cuCtxWaitEvent.called
