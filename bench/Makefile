PYTHON ?= python3
PEERS := ../.venv-peers
REVERB := ../.venv-reverb
# The project's own constraints give the peers the same numpy and torch.
INSTALL := $(PEERS)/bin/pip install --quiet -c ../constraints.txt

.PHONY: peers reverb

peers: $(PEERS)/installed

$(PEERS)/installed: peers.txt peers-no-deps.txt ../constraints.txt
	test -d $(PEERS) || $(PYTHON) -m venv $(PEERS)
	$(INSTALL) -r peers.txt
	$(INSTALL) --no-deps -r peers-no-deps.txt
	touch $@

# Apart from the rest: TensorFlow takes 1.6 GB, and its pins clash with the project's.
reverb: $(REVERB)/installed

$(REVERB)/installed: reverb.txt
	test -d $(REVERB) || $(PYTHON) -m venv $(REVERB)
	$(REVERB)/bin/pip install --quiet -r reverb.txt
	touch $@
