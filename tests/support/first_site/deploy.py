"""pyinfra inventory deploy.py"""

from mlrack import stages

stages.preflight()  # Settings, sources, cluster and hosts: all problems at once, before any write.
stages.hosts()  # The operating system and the container runtime.
stages.definitions()  # Every namespace and CRD.
stages.controllers()  # Every controller, so that image pulls overlap.
stages.resources()  # Per component: wait until it serves, then its runtimes, queues and teams.
stages.prune()  # What is no longer wanted, but never data.
stages.gpu_check()  # cuda-vectoradd, where it has not passed with this driver.
