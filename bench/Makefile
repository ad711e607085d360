PYTHON ?= python3
PEERS := ../.venv-peers
# The project's own constraints give the peers the same numpy and torch.
INSTALL := $(PEERS)/bin/pip install --quiet -c ../constraints.txt

.PHONY: peers

peers: $(PEERS)/installed

$(PEERS)/installed: peers.txt peers-no-deps.txt ../constraints.txt
	test -d $(PEERS) || $(PYTHON) -m venv $(PEERS)
	$(INSTALL) -r peers.txt
	$(INSTALL) --no-deps -r peers-no-deps.txt
	touch $@
