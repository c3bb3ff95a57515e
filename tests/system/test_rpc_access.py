"""Every call, with no token, a revoked one, the wrong role and the wrong names."""

import contextlib
import ssl

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from epaup.store import receiver_id
from epaup.transport.channel import grpc
from epaup.trust.invite import SERVER_NAME, decode_invite
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.transmitter_pb2_grpc import TransmitterStub
from epaup_rx import Receiver
from epaup_tx import Admin, Publisher
from tests.fleet import Fleet
from tests.synthetic import Training

SERVICE = pb.DESCRIPTOR.services_by_name["Transmitter"]
PUBLISHERS_ONLY = {
    "Prepare",
    "Upload",
    "UploadDraft",
    "Uploaded",
    "Commit",
    "Pin",
    "Status",
    "WatchStatus",
}
IDENTITY = pb.ReceiverIdentity(secret=b"s" * 32, label="light")
Code = grpc.StatusCode


class Rig:
    def __init__(self, fleet, admin, channel):
        self.fleet, self.admin, self.channel = fleet, admin, channel
        self.stub = TransmitterStub(channel)

    def token(self, role="publish", names="*"):
        made = self.admin.invite(role, names)
        return made.id, [("authorization", f"Bearer {decode_invite(made.invite, '').token}")]

    def status_of(self, method, metadata):
        """The status of a call about the name 'secret'."""
        request = getattr(pb, method.input_type.name)()
        fields = request.DESCRIPTOR.fields_by_name
        for field, value in (("name", "secret"), ("blob", "0" * 64), ("record", "0" * 64)):
            if field in fields and isinstance(getattr(request, field), str):
                setattr(request, field, value)
        if "patterns" in fields:
            request.patterns.append("secret")
        if "receiver" in fields:
            request.receiver.CopyFrom(IDENTITY)
        try:
            answer = getattr(self.stub, method.name)(
                iter([request]) if method.client_streaming else request, 20, metadata
            )
            if method.server_streaming:
                next(answer)
                answer.cancel()
        except grpc.RpcError as error:
            return error.code()
        return Code.OK


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    with Fleet(folder) as fleet, Admin(fleet.home) as admin, Publisher(fleet.home) as publisher:
        for name in ("secret", "team-a"):
            publisher.publish(Training().save(folder / "adapter"), name)
        authority = ssl.DER_cert_to_PEM_cert(
            decode_invite(admin.invite().invite, "").ca_certificate
        )
        options = [("grpc.ssl_target_name_override", SERVER_NAME)]
        with grpc.secure_channel(
            fleet.address, grpc.ssl_channel_credentials(authority.encode()), options
        ) as channel:
            yield Rig(fleet, admin, channel)


every_method = pytest.mark.parametrize(
    "method", list(SERVICE.methods), ids=lambda method: method.name
)


@every_method
def test_the_right_token_is_let_in(rig, method):
    assert rig.status_of(method, rig.token()[1]) not in (
        Code.UNAUTHENTICATED,
        Code.PERMISSION_DENIED,
        Code.UNKNOWN,
    )


@every_method
def test_no_token_or_an_unknown_one(rig, method):
    for metadata in ([], [("authorization", "Bearer guess")], [("authorization", "")]):
        assert rig.status_of(method, metadata) == Code.UNAUTHENTICATED


@every_method
def test_a_revoked_token(rig, method):
    id, metadata = rig.token()
    stream = rig.stub.Watch(pb.WatchRequest(patterns=["*"]), 20, metadata)
    next(stream)
    rig.admin.revoke_invite(id)
    with pytest.raises(grpc.RpcError):
        next(stream)
    assert stream.code() == Code.UNAUTHENTICATED
    assert rig.status_of(method, metadata) == Code.UNAUTHENTICATED


@every_method
def test_the_wrong_role(rig, method):
    denied = rig.status_of(method, rig.token("receive")[1]) == Code.PERMISSION_DENIED
    assert denied == (method.name in PUBLISHERS_ONLY)


@every_method
def test_the_wrong_names(rig, method):
    expected = Code.OK if method.name == "Report" else Code.PERMISSION_DENIED
    assert rig.status_of(method, rig.token(names="team-*")[1]) == expected


def test_wildcards_show_only_what_the_token_covers(rig):
    _, metadata = rig.token(names="team-*")
    stream = rig.stub.Watch(pb.WatchRequest(patterns=["*", "s*"]), 20, metadata)
    states = [
        next(stream),
        rig.stub.List(pb.ListRequest(patterns=["*", "s*"]), 20, metadata),
        rig.stub.Status(pb.StatusRequest(), 20, metadata).state,
    ]
    stream.cancel()
    assert [[named.name for named in state.heads] for state in states] == [["team-a"]] * 3


def test_a_record_cannot_be_read_through_another_name(rig):
    from epaup_proto.v1.trust_pb2 import Head

    state = rig.stub.List(pb.ListRequest(patterns=["secret"]), 20, rig.token()[1])
    record = Head.FromString(state.heads[0].head.payload).stable.record
    with pytest.raises(grpc.RpcError) as caught:
        rig.stub.GetRecord(
            pb.GetRecordRequest(name="team-a", record=record), 20, rig.token(names="team-*")[1]
        )
    assert caught.value.code() == Code.NOT_FOUND


@pytest.mark.parametrize(
    ("name", "blob"), [("team-a", "../secret"), ("team-a/../secret", "0" * 64)]
)
def test_a_fetch_cannot_leave_its_name(rig, name, blob):
    with pytest.raises(grpc.RpcError) as caught:
        next(
            rig.stub.Fetch(pb.FetchRequest(name=name, blob=blob), 20, rig.token(names="team-*")[1])
        )
    assert caught.value.code() == Code.INVALID_ARGUMENT


def test_a_receiver_reports_only_as_itself_and_within_its_names(rig):
    _, metadata = rig.token("receive", "team-*")
    with Receiver(home=rig.fleet.home) as honest, Publisher(rig.fleet.home) as publisher:
        publisher.publish(rig.fleet.folder / "adapter", "team-a", wait=True)
        # The other's id is all that status gives away.
        liar = pb.ReceiverIdentity(secret=honest.id.encode(), label="liar")
        stream = rig.stub.Watch(pb.WatchRequest(patterns=["*"], receiver=liar), 20, metadata)
        next(stream)
        lies = [pb.NameReport(name=name, phase=pb.PHASE_REFUSED) for name in ("team-a", "secret")]
        rig.stub.Report(pb.ReportRequest(receiver=liar, reports=lies), 20, metadata)
        seen = {(n.name, r.id): r.state for n in publisher.status() for r in n.receivers}
        stream.cancel()
    assert seen["team-a", honest.id] == "live"
    assert seen["team-a", receiver_id(liar.secret)] == "refused"
    assert ("secret", receiver_id(liar.secret)) not in seen


def test_health_and_reflection_need_no_token(rig):
    request = health_pb2.HealthCheckRequest(service=SERVICE.full_name)
    assert (
        health_pb2_grpc.HealthStub(rig.channel).Check(request, 20).status
        == health_pb2.HealthCheckResponse.SERVING
    )
    assert SERVICE.full_name in ProtoReflectionDescriptorDatabase(rig.channel).get_services()


def test_there_is_no_way_in_without_tls(rig):
    with (
        contextlib.closing(grpc.insecure_channel(rig.fleet.address)) as plain,
        pytest.raises(grpc.RpcError) as caught,
    ):
        TransmitterStub(plain).List(pb.ListRequest(), 20, rig.token()[1])
    assert caught.value.code() == Code.UNAVAILABLE
