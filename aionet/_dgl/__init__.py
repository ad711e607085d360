"""DGL's bare frames: no handshake, acknowledgements or resending."""
