"""The verb that steers a rollout, in a scheduled job or on a workstation."""

from argparse import Namespace
from functools import partial

from abupdate.cli import report
from abupdate.errors import Code, Error


def rollout(args: Namespace) -> None:
    from abupdate.fleet import rollout as rollouts
    from abupdate.fleet.rollout import Order
    from abupdate.fleet.survey import Inputs, survey
    from abupdate.signing import keys, signers

    if args.order in (Order.PAUSE, Order.RESUME):
        if args.dry_run:
            raise Error(f"--{args.order} has no dry run", hint="Leave it out.", code=Code.INVALID_ARGUMENT)
        result = rollouts.set_paused(args.to, args.channel, paused=args.order == Order.PAUSE)
    else:
        if not (args.order or args.reports):
            hint = "Add --reports PLACE, with the ledger or the accepted keys."
            raise Error("a rollout goes by the devices' reports", hint=hint, code=Code.INVALID_ARGUMENT)
        if not isinstance(key := signers.load(args.job_key), keys.PrivateKey):
            hint = "Name a file, or env:NAME."
            raise Error(
                "a program can only sign, and the plan has to be opened", hint=hint, code=Code.BAD_KEY
            )
        order = Order(args.order) if args.order else partial(survey, Inputs.of(args), channel_place=args.to)
        result = rollouts.steer(args.to, args.channel, key, order, dry_run=args.dry_run)
    is_change = result.action not in ("none", "wait") and not args.dry_run
    data = {
        "result": "done" if is_change else "nothing-to-do",
        "action": result.action,
        "message": result.message,
    }
    note = ["Nothing has been changed."] if args.dry_run else []
    report.result(data | result.details, [result.message, *result.lines, *note], as_json=args.json)
