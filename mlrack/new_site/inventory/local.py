"""The cluster that kubectl would use now. No SSH: the machines are neither read nor changed.

mlrack deploy inventory/local.py
"""

import os

# pyinfra needs one host to run on. It is in no node group, so nothing is done to this machine.
local = [("@local", {"kubeconfig": os.environ.get("KUBECONFIG") or "~/.kube/config"})]
