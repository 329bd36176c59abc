"""relay.py A B LOG: the cable between two ports of a test's own switch. It records what crosses, and can change it.

Each line of input is answered. After "flip N", one bit is flipped in the Nth byte of TCP data from then on. After
"most N", frames with more than N bytes of TCP data are dropped, as by a switch whose MTU is too small.
"""

import select
import socket
import struct
import sys

ETH_P_ALL = 3
SOL_PACKET, PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING = 263, 15, 23
SO_RCVBUFFORCE = 33
# With this header before each frame, large segments pass whole, and their checksums are left to the kernel.
VNET_BYTES = 10
IP_AT = VNET_BYTES + 14


def open_port(name):
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL))
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
    port.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 32 << 20)
    port.bind((name, ETH_P_ALL))
    return port


def data_start(frame):
    """Where the frame's TCP data begins: its end, if it has none."""
    if struct.unpack_from("!H", frame, IP_AT - 2)[0] != 0x0800 or frame[IP_AT + 9] != socket.IPPROTO_TCP:
        return len(frame)
    tcp_at = IP_AT + 4 * (frame[IP_AT] & 15)
    return tcp_at + 4 * (frame[tcp_at + 12] >> 4)


def main():
    first, second = open_port(sys.argv[1]), open_port(sys.argv[2])
    other = {first: second, second: first}
    set_to = {"flip": -1, "most": sys.maxsize}
    with open(sys.argv[3], "wb", buffering=0) as log:
        print(flush=True)
        while True:
            for ready in select.select([sys.stdin, first, second], [], [])[0]:
                if ready is sys.stdin:
                    name, number = (sys.stdin.readline() or sys.exit()).split()
                    set_to[name] = int(number)
                    print(flush=True)
                    continue
                frame = bytearray(ready.recv(1 << 17))
                start = data_start(frame)
                if len(frame) - start > set_to["most"]:
                    continue
                if 0 <= set_to["flip"] < len(frame) - start:
                    frame[start + set_to["flip"]] ^= 4
                set_to["flip"] -= len(frame) - start
                log.write(frame[start:])
                other[ready].send(frame)


main()
