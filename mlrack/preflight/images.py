"""Check that the site's registry has the images that a run is about to use."""

from collections.abc import Callable, Iterable, Iterator

from mlrack.errors import MlrackError, Problem
from mlrack.images import list_images
from mlrack.kube.objects import Obj, Ref
from mlrack.registry import access
from mlrack.run import Run
from mlrack.stack.render import ComponentStack

_BUNDLE_AND_PUSH = "Add them with `mlrack bundle DIR --images`, and then `--push`."
_IF_ONLINE = "If the nodes can pull them without it, set `allow_missing_images`."


def check_images(run: Run, render_components: Callable[[], ComponentStack]) -> Iterator[Problem]:
    """Yield a problem if the site's registry lacks an image of an object that the run writes."""
    if not access.checked_setting(run.site):
        return
    images = access.without_excluded(run.settings, images_of_changed_objects(render_components()))

    def find_missing() -> list[str]:
        if access.has_bundled_images(run.site):
            access.require_mirrored(run.settings, images)
        needed = access.images_from_site_registry(run.settings, images)
        return access.missing_images(run, needed, access.node_architectures(run.site))

    yield from missing_image_problems(run, find_missing)


def missing_image_problems(run: Run, find_missing: Callable[[], list[str]]) -> Iterator[Problem]:
    """Yield one problem that names all missing images, or that says why they cannot be found."""
    setting = access.checked_setting(run.site) or "images"
    try:
        missing = find_missing()
    except MlrackError as error:
        remedy = error.remedy or "Fix the registry, or this machine's route to it."
        yield Problem(setting, error.cause, f"{remedy} `allow_missing_images` skips this check.")
    else:
        if missing:
            cause = "\n".join(["The registry lacks these images:", *missing])
            yield Problem(setting, cause, f"{_BUNDLE_AND_PUSH} {_IF_ONLINE}")


def images_of_changed_objects(stack: ComponentStack) -> list[str]:
    """Return the images of the objects that the run creates or changes, and of their Helm hooks.

    The other objects' pods run already, so a converged run has no image to ask for.
    """
    changed = {diff.ref for diff in stack.planner.plan(stack.objects()) if diff.action}
    objects: list[Obj] = []
    for part in stack.selected_components if changed else ():
        if own := [obj for obj in part.objects() if Ref.of(obj) in changed]:
            objects += [*own, *(part.rollout.hooks if part.rollout else ())]
    return images_of(stack, objects)


def images_of(stack: ComponentStack, objects: Iterable[Obj]) -> list[str]:
    """Return the objects' images. The GPU nodes decide the tags that end in an operating system."""
    site = stack.site
    names = {machine.node for machine in site.machines if "gpu_nodes" in machine.groups}
    with_gpus = [node for name in names if name and (node := site.node(name))]
    return list_images(objects, with_gpus or site.nodes, stack.image_fields)


def reasons_images_cannot_be_pulled(run: Run, workloads: dict[str, list[Obj]]) -> dict[str, str]:
    """Return why the site's registry cannot serve a component's workloads, by its name."""
    if not access.checked_setting(run.site):
        return {}
    needed = {
        name: access.images_from_site_registry(run.settings, images_of(run.stack, objects))
        for name, objects in workloads.items()
    }
    every_image = sorted({image for images in needed.values() for image in images})
    try:
        missing = access.missing_images(run, every_image, access.node_architectures(run.site))
    except MlrackError as error:
        reason = f"its images may not be there to pull. {error.cause.rstrip('.')}"
        return {name: reason for name, images in needed.items() if images}
    return {
        name: f"the registry lacks {', '.join(lacking)}"
        for name, images in needed.items()
        if (lacking := [image for image in images if image in missing])
    }
