"""What holds for the whole cluster."""

stack_release = "2026.08"

# The flavors gtx-980, a100 and h100, and cpu for the worker.
flavors_by_model = True

teams = [
    {
        "name": "vision",
        "owner": "vision@example.com",
        "quota": {"gpu": {"h100": 3, "a100": 4}},
    },
    {
        "name": "course",
        "owner": "course@example.com",
        "quota": {"gpu": {"gtx-980": 4}},
        "borrow_gpus": {"h100": 2},
    },
]
