"""The oracle: what must hold of the scores and the contacts, given only what the visitors sent and were told.

A feature that is not flagged must hold every event of its window that the gateway had acknowledged before the
application was first sent, and no event twice or from outside the window. One thing is allowed: a feature by device
may lack another person's event that was acknowledged less than `IN_FLIGHT_S` before. Even then, of two applications
from one device, the later one counts the earlier, or one of the two is flagged.
"""

from collections import Counter, defaultdict

from lendstream.events.topics import ACTIVITY, APPLICATIONS

IN_FLIGHT_S = 2
# A call that was checked just before an opt-out may reach the webhook just after it.
CALL_UNDER_WAY_S = 1

FEATURES = {
    f"{topic}_by_{by}": {"aggregate": "sum", "field": "bit", "on": topic, "by": by, "window": "1d"}
    for topic in (ACTIVITY, APPLICATIONS)
    for by in ("applicant_id", "device_id")
}
DEVICE_APPLICATIONS = f"{APPLICATIONS}_by_device_id"


class Findings:
    def __init__(self):
        self.counts = Counter()
        # By kind. It is empty if all is well.
        self.wrong = defaultdict(list)

    def expect(self, holds, kind, example):
        if not holds:
            self.wrong[kind].append(example)


def check_scores(sent, scores, findings):
    by_device, by_application = defaultdict(list), defaultdict(list)
    for event in sent:
        if "attributes" in event.body:
            by_device[event.body["attributes"]["device_id"]].append(event)
    for score in scores:
        by_application[score["application_id"]].append(score)
    applications = {event.body["application_id"]: event for event in sent if event.topic == APPLICATIONS}
    for name in by_application.keys() - applications.keys():
        findings.wrong["scores of nothing that was sent"].append(name)
    for name, application in applications.items():
        findings.counts["applications"] += 1
        if len(by_application[name]) != 1:
            findings.wrong["repeated scores" if by_application[name] else "missing scores"].append(name)
            continue
        [score] = by_application[name]
        findings.expect(application.answer in (None, score), "answers that differ from the score", name)
        is_referred = score.get("decision") == "refer"
        findings.expect(is_referred == bool(score["incomplete_features"]), "referrals that differ from the flags", name)
        household = by_device[application.body["attributes"]["device_id"]]
        findings.counts[_check_features(application, score, household, by_application, findings)] += 1


def _check_features(application, score, household, scores, findings):
    """Returns which kind of score it is."""
    kind, own = "exact", application.body
    for name in FEATURES.keys() - score["incomplete_features"]:
        feature, unexplained = FEATURES[name], int(score["features"][name] or 0)
        for event in household:
            is_own = event.body["applicant_id"] == own["applicant_id"]
            is_of_entity = is_own or feature["by"] == "device_id"
            if event.topic != feature["on"] or event is application or not is_of_entity:
                continue
            bit, example = event.body["attributes"]["bit"], (own["application_id"], name, event.body["event_id"])
            if unexplained & bit and event.body["time"] <= own["time"]:
                unexplained ^= bit
            elif event.body["time"] < own["time"]:
                if (age_s := application.sent_at - event.acknowledged_at) > 0:
                    kind = "lacking an event in flight"
                    findings.expect(not is_own and age_s < IN_FLIGHT_S, "events missed", (*example, round(age_s, 3)))
                if name == DEVICE_APPLICATIONS and not is_own:
                    others = scores[event.body["application_id"]]
                    is_flagged = all(name in other["incomplete_features"] for other in others)
                    findings.expect(is_flagged, "applications that overtook each other unflagged", example)
        findings.expect(not unexplained, "events counted wrongly", (own["application_id"], name))
    return "flagged" if score["incomplete_features"] else kind


def check_contacts(calls, opt_outs, freezes, findings):
    """`calls` has the wall times of the webhook's calls, by applicant and intervention.

    `freezes` are the dispatcher's. Nothing can recall a call that was frozen between its check and its sending.
    """
    findings.counts.update({"opt-outs": len(opt_outs), "people contacted": len(calls)})
    for applicant, interventions in calls.items():
        findings.expect(len(interventions) == 1, "contacts over the cap", applicant)
        for times in interventions.values():
            findings.counts["calls repeated"] += len(times) - 1
            called_at = max(times)
            if applicant in opt_outs and called_at > (opted_out_at := opt_outs[applicant].acknowledged_at):
                frozen_s = sum(max(0, min(end, called_at) - max(start, opted_out_at)) for start, end in freezes)
                findings.counts["calls under way at an opt-out"] += 1
                late_s = round(called_at - opted_out_at - frozen_s, 3)
                findings.expect(late_s < CALL_UNDER_WAY_S, "contacts after an opt-out", (applicant, late_s))


def check_same(kind, expected, found, findings):
    expected, found = Counter(expected), Counter(found)
    for example in ((expected - found) + (found - expected)).elements():
        findings.wrong[kind].append(example)
