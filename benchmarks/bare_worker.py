"""A vLLM worker extension that takes part in a broadcast and does nothing with the bytes."""

import torch


class BareReceiver:
    def bare_receive(self, nbytes: str) -> None:
        if not hasattr(self, "bare_buffer"):
            self.bare_buffer = torch.zeros(int(nbytes), dtype=torch.uint8, device=self.device)
        self.weight_transfer_engine.model_update_group.broadcast(self.bare_buffer, src=0)
