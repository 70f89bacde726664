"""The verb that shows the fleet, on a workstation."""

from argparse import Namespace

from abupdate.cli import report


def fleet(args: Namespace) -> None:
    from abupdate.fleet.survey import Inputs, survey

    sightings = survey(Inputs.of(args), channel_place=args.to)
    devices = [{"device_id": s.enrolled_as or (s.report and s.report.device_id)} for s in sightings]
    report.result({"devices": devices}, (str(d["device_id"]) for d in devices), as_json=args.json)
