"""Dynamo's standalone indexer."""

import json

from harness import wait_for


class Indexer:
    def __init__(self, shell, block_size):
        self._shell = shell
        self.program = shell.start("indexer", 8090, venv="dynamo")
        self.program.wait_ready()
        shell.output("register", BLOCK_SIZE=str(block_size))

    def query(self, token_ids):
        return json.loads(self._shell.output("query", TOKEN_IDS=json.dumps(token_ids)))

    def wait_tiers(self, token_ids, **tokens):
        """Each tier's count includes the faster ones'."""

        def matches():
            instances = self.query(token_ids)["instances"].values()
            return any(tokens.items() <= one.items() for one in instances)

        wait_for(matches, f"a match of {tokens}", 60)

    def matched(self, token_ids):
        reply = self.query(token_ids)
        return max((n for ranks in reply["scores"].values() for n in ranks.values()), default=0)

    def wait_matched(self, token_ids, tokens):
        wait_for(lambda: self.matched(token_ids) == tokens, f"a match of {tokens} tokens", 60)
