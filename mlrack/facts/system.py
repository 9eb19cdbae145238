"""Parse the facts about the operating system: hardware, kernel modules and security."""

import ipaddress
import os
import re
import struct
from typing import Literal

import yaml

from mlrack.facts.model import Distribution, Family, Gpu, Port, SoftwareProvider
from mlrack.facts.survey import SurveyScriptOutput

_SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
_FAMILIES: dict[Family, set[str]] = {
    "debian": {"debian", "ubuntu"},
    "rhel": {"rhel", "centos", "fedora"},
}
INOTIFY_INSTANCES = "fs.inotify.max_user_instances"
INOTIFY_WATCHES = "fs.inotify.max_user_watches"


def linux_distribution(survey: SurveyScriptOutput) -> Distribution:
    text = survey.file_text("/etc/os-release")
    if text == "":
        text = survey.file_text("/usr/lib/os-release")
    pairs = re.findall(r"(?m)^(\w+)=(.*)", text or "")
    values = {key: value.strip().strip("\"'") for key, value in pairs}
    names = {values.get("ID", ""), *values.get("ID_LIKE", "").split()}
    family = next((family for family, known in _FAMILIES.items() if names & known), None)
    return Distribution(values.get("ID", ""), values.get("VERSION_ID", ""), family or "other")


def ip_addresses(survey: SurveyScriptOutput) -> tuple[str, ...]:
    text = survey.record_text("output", "addresses")
    found = []
    for word in re.findall(r"inet6? ([^/\s]+)", text) or text.split():
        try:
            found.append(str(ipaddress.ip_address(word)))
        except ValueError:
            continue
    return tuple(found)


def listening_ports(survey: SurveyScriptOutput) -> tuple[Port, ...]:
    found = set()
    sockets = re.findall(
        r"(tcp|udp)6?: *\d+: (\w+):(\w+)", survey.record_text("output", "listening")
    )
    for protocol, digits, number in sockets:
        # The kernel prints an address as 32-bit words, in the host's little-endian order.
        words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
        address = ipaddress.ip_address(struct.pack(f"<{len(words)}I", *words))
        address = getattr(address, "ipv4_mapped", None) or address
        found.add(
            Port(int(number, 16), protocol.upper(), "" if address.is_unspecified else str(address))
        )
    return tuple(sorted(found))


def nvidia_gpus(survey: SurveyScriptOutput) -> tuple[Gpu, ...] | None:
    found = []
    for address, text in survey.record_texts_by_name("pci").items():
        if not (fields := re.fullmatch(r"0x([0-9a-f]{6}) 0x([0-9a-f]{4}) (.*)", text)):
            survey.unreadable["/sys/bus/pci/devices"] = f"{address} has no readable class or id"
        elif fields[1].startswith("03"):
            found.append(Gpu(address, int(fields[2], 16), fields[3]))
    return None if "/sys/bus/pci/devices" in survey.unreadable else tuple(found)


def is_kernel_module_loaded(survey: SurveyScriptOutput, name: str) -> bool | None:
    modules = survey.file_text("/proc/modules")
    return None if modules is None else bool(re.search(rf"(?m)^{name} ", modules))


def nvidia_driver_provider(survey: SurveyScriptOutput) -> SoftwareProvider | None:
    if any(path.startswith("/run/nvidia/") for path in survey.record_bytes_by_name("exists")):
        return "operator"
    if survey.has_record("program", "nvidia.ko"):
        return "host"
    loaded = bool(nvidia_driver_version(survey)) or is_kernel_module_loaded(survey, "nvidia")
    if not loaded:
        return None if loaded is None else "none"
    # A loaded module without nvidia-smi on the host was left by the operator's driver container.
    return "host" if survey.has_record("program", "nvidia-smi") else "operator"


def nvidia_driver_version(survey: SurveyScriptOutput) -> str:
    text = survey.file_text("/proc/driver/nvidia/version") or ""
    found = re.search(r"NVRM version:.*?\s(\d+\.\d+(?:\.\d+)?)\s", text)
    return found[1] if found else ""


def container_toolkit_provider(survey: SurveyScriptOutput) -> SoftwareProvider:
    if survey.has_record("exists", "/usr/local/nvidia/toolkit/nvidia-container-runtime"):
        return "operator"
    programs = ("nvidia-ctk", "nvidia-container-runtime")
    return "host" if any(survey.has_record("program", name) for name in programs) else "none"


def toolkit_obeys_visible_devices(survey: SurveyScriptOutput) -> bool:
    """Return whether NVIDIA's toolkit obeys NVIDIA_VISIBLE_DEVICES in unprivileged pods."""
    switched_off = r"(?m)^\s*accept-nvidia-visible-devices-envvar-when-unprivileged\s*=\s*false"
    config = survey.file_text("/etc/nvidia-container-runtime/config.toml")
    return not re.search(switched_off, config or "")


def has_nova_driver(survey: SurveyScriptOutput) -> bool:
    return survey.has_record("program", "nova_core.ko") or bool(
        is_kernel_module_loaded(survey, "nova_core")
    )


def modules_blocking_nvidia(survey: SurveyScriptOutput) -> tuple[str, ...]:
    """Return the kernel's own drivers for NVIDIA's GPUs that are loaded and in the way."""
    found = [name for name in ("nouveau", "nova_core") if is_kernel_module_loaded(survey, name)]
    # nova_core stays loaded beside NVIDIA's driver on the cards that it does not support.
    holds_gpu = any("nova" in gpu.driver.lower() for gpu in nvidia_gpus(survey) or ())
    harmless = is_kernel_module_loaded(survey, "nvidia") and not holds_gpu
    return tuple(name for name in found if name == "nouveau" or not harmless)


def is_nouveau_blacklisted(survey: SurveyScriptOutput) -> bool | None:
    def is_blacklisted(name: str) -> bool:
        on_command_line = rf"(modprobe\.|module_)blacklist=(\S*,)?{name}(,|\s|$)"
        in_file = rf"(?m)^\s*blacklist\s+{name}\s*$"
        return bool(re.search(on_command_line, survey.file_text("/proc/cmdline") or "")) or any(
            re.search(in_file, text)
            for text in _effective_drop_in_files(survey, "modprobe").values()
        )

    if is_blacklisted("nouveau") and (
        not has_nova_driver(survey) or is_blacklisted("nova[-_]core")
    ):
        return True
    return None if any("/modprobe.d/" in path for path in survey.unreadable) else False


def is_secure_boot_enabled(survey: SurveyScriptOutput) -> bool | None:
    if any(path.startswith("/sys/firmware/efi/") for path in survey.unreadable):
        return None
    # Four bytes of attributes come before the value.
    return survey.record_bytes_by_name("file").get(_SECURE_BOOT, b"")[4:5] == b"\x01"


def requires_signed_modules(survey: SurveyScriptOutput) -> bool | None:
    lockdown = survey.file_text("/sys/kernel/security/lockdown")
    enforced = survey.file_text("/sys/module/module/parameters/sig_enforce")
    if enforced == "Y" or (lockdown and "[none]" not in lockdown):
        return True
    return None if None in (lockdown, enforced) else False


def selinux_mode(
    survey: SurveyScriptOutput,
) -> Literal["enforcing", "permissive", "disabled"] | None:
    mode = survey.file_text("/sys/fs/selinux/enforce")
    if mode is None:
        return None
    return "enforcing" if mode == "1" else "permissive" if mode else "disabled"


def inotify_limits(survey: SurveyScriptOutput) -> dict[str, int]:
    names = (INOTIFY_INSTANCES, INOTIFY_WATCHES)
    values = {name: survey.file_text(f"/proc/sys/{name.replace('.', '/')}") for name in names}
    return {name: int(value) for name, value in values.items() if value and value.isdecimal()}


def inotify_limits_by_sysctl_file(survey: SurveyScriptOutput) -> dict[str, dict[str, int]]:
    setting = r"(?m)^\s*-?(fs[./]inotify[./]\w+)\s*=\s*(\d+)\s*$"
    return {
        path: {name.replace("/", "."): int(value) for name, value in found}
        for path, text in _effective_drop_in_files(survey, "sysctl").items()
        if (found := re.findall(setting, text))
    }


def api_server_proxy_variables(survey: SurveyScriptOutput) -> dict[str, str]:
    path = "/etc/kubernetes/manifests/kube-apiserver.yaml"
    text = survey.file_text(path) or ""
    if "_proxy" not in text.lower():
        return {}
    try:
        variables = {
            str(variable["name"]).upper(): str(variable.get("value", ""))
            for container in yaml.safe_load(text)["spec"]["containers"]
            for variable in container.get("env") or []
        }
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        survey.unreadable[path] = "it is not a Pod in YAML"
        return {}
    names = (name for name in variables if name in ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"))
    return {name: re.sub(r"(?s)^(\w+://)?.*@", r"\1", variables[name]) for name in names}


def _effective_drop_in_files(survey: SurveyScriptOutput, record_type: str) -> dict[str, str]:
    """Return the text of the files in a family of *.d folders, by path, in reading order.

    A file in /etc hides a file of the same name in /usr.
    """
    texts = survey.record_texts_by_name(record_type)
    paths = {drop_in_sort_key(path): path for path in texts}
    return {paths[name]: texts[paths[name]] for name in sorted(paths)}


def drop_in_sort_key(path: str) -> bytes:
    """Return the key by which the files of a family of *.d folders are read in order."""
    return os.fsencode(path.rpartition("/")[2])
