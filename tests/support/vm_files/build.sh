#!/bin/bash
# build.sh FOLDER KUBELET [MIRROR]: makes a Debian disk, its boot loader and SSH keys in FOLDER.
set -euo pipefail
cd "$1"
kubelet=$2
shift 2

packages=(
    linux-image-amd64 initramfs-tools zstd grub-pc-bin grub-common
    systemd-sysv udev dbus kmod procps iproute2 openssh-server sudo
    containerd runc containernetworking-plugins iptables nfs-kernel-server
)
mmdebstrap --variant=apt --include="${packages[*]}" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --essential-hook='mkdir -p "$1/etc/initramfs-tools/conf.d"' \
    --essential-hook='echo MODULES=list >"$1/etc/initramfs-tools/conf.d/few"' \
    trixie root "$@"

put() { mkdir -p "root${1%/*}" && cat >"root$1"; }
inside() { chroot root "$@"; }

install -m 755 "$kubelet" root/usr/bin/kubelet
put /etc/hostname <<<vm
put /etc/hosts <<<"127.0.0.1 localhost vm"
put /etc/fstab <<<"/dev/vda / ext4 defaults 0 0"
put /etc/resolv.conf </dev/null
tr -d - </proc/sys/kernel/random/uuid | put /etc/machine-id
put /etc/systemd/network/eth0.network <<<$'[Match]\nName=eth0\n[Network]\nAddress=10.0.2.15/24'
# An emulated processor on a busy machine misses the usual 90 s.
put /etc/systemd/system.conf.d/slow.conf <<<$'[Manager]\nDefaultTimeoutStartSec=600'
inside systemctl enable systemd-networkd
# Each of these costs an emulated boot many seconds, and no test needs it.
inside systemctl mask apt-daily{,-upgrade}.timer {e2scrub_all,fstrim,dpkg-db-backup}.timer \
    e2scrub_reap systemd-networkd-wait-online modprobe@.service getty.target
# Only the tests of NFS start these.
inside systemctl disable nfs-{server,blkmap,client.target} rpcbind{,.socket}
mkdir -p root/etc/systemd/system-generators
ln -s /dev/null root/etc/systemd/system-generators/systemd-ssh-generator
ln -s /dev/null root/etc/udev/rules.d/80-drivers.rules

ssh-keygen -q -t ed25519 -N '' -f key
cp root/etc/ssh/ssh_host_ed25519_key.pub host_key.pub
inside useradd --create-home deployer
put /home/deployer/.ssh/authorized_keys <key.pub
put /etc/sudoers.d/deployer <<<"deployer ALL=(ALL) NOPASSWD: ALL"

# Only the initramfs loads nouveau, so a blacklist that misses the initramfs does nothing.
printf '%s\n' virtio_{pci,blk,net,rng} crc32c_generic ext4 nouveau | put /etc/initramfs-tools/modules
inside update-initramfs -u -k all

# QEMU starts this GRUB, and GRUB reads the kernel and the initramfs from the disk at each boot.
put /boot/grub.cfg <<END
linux (hd0)/vmlinuz root=/dev/vda console=ttyS0 net.ifnames=0 mitigations=off cryptomgr.notests
initrd (hd0)/initrd.img
boot
END
inside grub-mkimage -O i386-pc -p '(hd0)/boot' -c /boot/grub.cfg -o /boot/core.img \
    biosdisk ext2 linux boot
cat root/usr/lib/grub/i386-pc/lnxboot.img root/boot/core.img >grub

mkfs.ext4 -q -d root disk 6G
rm -rf --one-file-system root
