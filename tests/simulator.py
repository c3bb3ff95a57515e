"""A transmitter that misbehaves on demand. It speaks real gRPC over TLS, and holds every key."""

import queue
import time
from concurrent.futures import ThreadPoolExecutor

from epaup.fetch.assemble import Assembly
from epaup.fetch.download import Download
from epaup.formats.release import blob_id, blob_size, open_release
from epaup.names import digest_of
from epaup.system.cancellation import Cancellation
from epaup.transport.channel import HINT_KEY, SERVER_OPTIONS, chunks_of, grpc
from epaup.trust.dsse import HEAD_TYPE, KEYRING_TYPE, new_key, public_bytes, sign
from epaup.trust.invite import encode_invite
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1 import transmitter_pb2_grpc
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.trust_pb2 import Head, Invite, Keyring, PublisherKey
from epaup_tx.fleet import certificates
from epaup_tx.pack.packer import Earlier, pack
from epaup_tx.read.adapter import Adapter

NAME = "support"


def keyring(fleet, version, root, publishers, *signers):
    """`publishers` gives each key's names."""
    listed = [PublisherKey(key=public_bytes(key), names=names) for key, names in publishers.items()]
    body = Keyring(fleet=fleet, version=version, root=public_bytes(root), publishers=listed)
    return sign(KEYRING_TYPE, body.SerializeToString(), *(signers or [root]))


def honest_chunks(blob, offset):
    return (blob[at : at + 65536] for at in range(offset, len(blob), 65536))


def assemble(release, place, blob, materials, folder):
    """Decode one of a release's recipes from its blob's file. Gives the verified folder."""
    recipe = release.record.recipes[place]
    download = Download(folder, blob_id(recipe), blob_size(recipe), recipe.frames)
    download.save(lambda *_: chunks_of(blob), Cancellation())
    assembly = Assembly([download], materials, folder / "files", Cancellation())
    assembly.run(release.manifest, [recipe.frames])
    assembly.check(release.manifest)
    return folder / "files"


class Simulator(transmitter_pb2_grpc.TransmitterServicer):
    def __init__(self, folder):
        self.root, self.key = new_key(), new_key()
        self.fleet = digest_of(public_bytes(self.root))
        self.keyrings = [keyring(self.fleet, 1, self.root, {self.key: ["*"]})]
        self.heads, self.records, self.blobs, self.reports = {}, {}, {}, {}
        self.chunks = honest_chunks
        self.sent_bytes = 0
        self.identities, self.versions = [], []
        self._folder, self._streams, self._packed = folder, [], {}
        tls = certificates.issue(new_key())
        self._server = grpc.server(ThreadPoolExecutor(32), options=SERVER_OPTIONS)
        transmitter_pb2_grpc.add_TransmitterServicer_to_server(self, self._server)
        credentials = grpc.ssl_server_credentials([(tls.tls_key, tls.tls_chain)])
        port = self._server.add_secure_port("127.0.0.1:0", credentials)
        self._server.start()
        self.invite = encode_invite(
            Invite(
                address=f"127.0.0.1:{port}",
                ca_certificate=tls.tls_authority,
                fleet=self.fleet,
                root=public_bytes(self.root),
                keyring_version=1,
                token="token",
            )
        )

    def close(self):
        self._server.stop(0).wait()

    def add(self, adapter, version, source=None, forge=None, base=""):
        """Store a release. `forge(record, blobs)` may change it before its digest is taken."""
        scratch = self._folder / f"packed-{len(self._packed)}"
        scratch.mkdir()
        earlier = [self._packed[source.record]] if source else []
        files = Adapter({file.name: file for file in adapter.iterdir()}, base=base)
        packed = pack(files, NAME, earlier, self.key, scratch)
        blobs = [blob.read_bytes() for blob in packed.blobs]
        if forge:
            forge(packed.record, blobs)
        encoded = packed.record.SerializeToString()
        pointer = Pointer(release=packed.digest, record=digest_of(encoded), version=version)
        self.records[pointer.record] = encoded
        self.blobs.update(zip(map(blob_id, packed.record.recipes), blobs, strict=True))
        self._packed[pointer.record] = (
            None
            if forge
            else Earlier.in_folder(open_release(NAME, pointer, encoded), packed.write_files())
        )
        return pointer

    def head(self, sequence, stable, key=None, **fields):
        body = Head(
            **{"fleet": self.fleet, "name": NAME, "sequence": sequence, "stable": stable, **fields}
        )
        return sign(HEAD_TYPE, body.SerializeToString(), key or self.key)

    def offer(self, head=None, name=NAME):
        """Tell every watcher the whole state again."""
        if head:
            self.heads[name] = head
        for stream in self._streams:
            stream.put(self._state())

    def rekey(self, version, publishers):
        self.keyrings = [keyring(self.fleet, version, self.root, publishers)]
        self.offer()

    def Watch(self, request, context):
        self.identities.append(request.receiver)
        self._streams.append(stream := queue.Queue())
        context.add_callback(lambda: stream.put(None))
        yield self._state()
        yield from iter(stream.get, None)

    def List(self, request, context):
        return self._state()

    def History(self, request, context):
        return self._state()

    def Versions(self, request, context):
        return pb.VersionList(versions=self.versions)

    def GetRecord(self, request, context):
        return pb.GetRecordResponse(record=self._find(self.records, request.record, context))

    def Fetch(self, request, context):
        for chunk in self.chunks(self._find(self.blobs, request.blob, context), request.offset):
            if chunk is None or not context.is_active():
                context.abort(grpc.StatusCode.UNAVAILABLE, "cut")
            if isinstance(chunk, float):
                time.sleep(chunk)
                continue
            self.sent_bytes += len(chunk)
            yield pb.Chunk(data=chunk)

    def Report(self, request, context):
        self.reports.update((report.name, report) for report in request.reports)
        return pb.ReportResponse()

    def _state(self):
        heads = [pb.NamedHead(name=name, head=head) for name, head in self.heads.items()]
        return pb.State(keyrings=self.keyrings, heads=heads)

    def _find(self, table, key, context):
        if key not in table:
            context.set_trailing_metadata([(HINT_KEY, b"")])
            context.abort(grpc.StatusCode.NOT_FOUND, "the transmitter lacks it")
        return table[key]
