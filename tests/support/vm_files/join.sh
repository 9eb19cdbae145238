# join.sh KUBECONFIG_TEXT: makes the machine a GPU node, laid out as kubeadm would.
set -eu
put() { mkdir -p "${1%/*}" && cat >"$1"; }

# QEMU's display adapter passes for an H100.
echo 0x10de | put /etc/gpu/vendor
echo 0x2330 | put /etc/gpu/device
put /etc/systemd/system/gpu.service <<'END'
[Unit]
Before=ssh.service
[Service]
Type=oneshot
ExecStart=mount --bind /etc/gpu/vendor /sys/bus/pci/devices/0000:00:02.0/vendor
ExecStart=mount --bind /etc/gpu/device /sys/bus/pci/devices/0000:00:02.0/device
[Install]
WantedBy=multi-user.target
END

put /etc/containerd/config.toml <<'END'
version = 2
imports = ["/etc/containerd/conf.d/*.toml"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "example.com/pause:1"
cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
END
put /etc/cni/net.d/10-pods.conflist <<'END'
{"cniVersion": "1.0.0", "name": "pods",
 "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}
END

printf '%s' "$1" | put /etc/kubernetes/kubelet.conf
# The taint and the label keep off the sandbox's pods, whose images do not exist.
put /var/lib/kubelet/config.yaml <<'END'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
registerWithTaints: [{key: example.com/real, effect: NoSchedule}]
resolvConf: ""
END
put /etc/systemd/system/kubelet.service <<'END'
[Unit]
After=containerd.service
StartLimitIntervalSec=0
[Service]
ExecStart=kubelet --config=/var/lib/kubelet/config.yaml \
    --kubeconfig=/etc/kubernetes/kubelet.conf --node-ip=10.0.2.15 \
    --node-labels=nvidia.com/gpu.deploy.operands=false
Restart=always
RestartSec=10
[Install]
WantedBy=multi-user.target
END

systemctl restart containerd
systemctl enable --now gpu kubelet
