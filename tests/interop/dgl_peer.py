"""The real DGL: receives every message on one port, then sends them all to another."""

import sys

from dgl.distributed import rpc

from tests.interop.dgl_messages import differences, make_messages, readable_by_dgl

HOST = "127.0.0.1"
QUEUE_BYTES = 256 << 20


def main(own_port, other_port):
    messages = make_messages()
    rpc.create_receiver(QUEUE_BYTES, "socket")
    rpc.wait_for_senders(HOST, own_port, 1)
    problems = []
    for number, sent in enumerate(readable_by_dgl(messages)):
        problems += differences(number, rpc.recv_rpc_message(), sent)
    if rpc.recv_rpc_message(200) is not None:
        problems.append("more messages arrived than were sent")

    rpc.create_sender(QUEUE_BYTES, "socket")
    rpc.connect_receiver(HOST, other_port, 0)
    if not rpc.connect_receiver_finalize(3):
        sys.exit("DGL could not connect to aionet")
    for message in messages:
        rpc.send_rpc_message(rpc.RPCMessage(*message._replace(data=bytearray(message.data))), 0)

    sys.stdin.read()  # the sockets stay open until they have been inspected
    rpc.finalize_sender()
    rpc.finalize_receiver()
    sys.exit("\n".join(f"aionet to DGL: {problem}" for problem in problems) or None)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
