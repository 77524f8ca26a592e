"""For runs on trio's mock clock."""

import trio


async def run_inline(function, *arguments, **_):
    """Stands in for `trio.to_thread.run_sync`, since the clock can't see threads."""
    await trio.lowlevel.checkpoint()
    return function(*arguments)


def all_tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return {task}.union(*map(all_tasks, children))
