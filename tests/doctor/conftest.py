import math

import pytest
import trustme

from adp_router.sim.emulator import Emulator


@pytest.fixture
async def engine():
    async with Emulator(ranks=2, speed=math.inf, events_port=0, replay_port=0) as engine:
        yield engine


@pytest.fixture
def certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    return {name: str(tmp_path / f"{name}.pem") for name in ("ca", "cert", "key")}
