-- `person` is a hash of the applicant's id. Every key is made of the message's own ids, so a repeat changes nothing.

CREATE TABLE facts (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;
INSERT INTO facts VALUES ('salt', hex(randomblob(16)));
CREATE TABLE positions (
    topic TEXT, partition INTEGER, next_offset INTEGER NOT NULL, PRIMARY KEY (topic, partition)
) WITHOUT ROWID;
-- Here `person` is hashed once more, with the store's salt, since these rows outlive an erasure.
CREATE TABLE erased (person INTEGER PRIMARY KEY, until_ms INTEGER NOT NULL);
-- What erased people added to the figures, with nothing that tells whose it was. erased.py describes both.
CREATE TABLE erased_totals (
    figure TEXT, day_ms INTEGER, key TEXT, count REAL NOT NULL, PRIMARY KEY (figure, day_ms, key)
) WITHOUT ROWID;
CREATE TABLE erased_pools (figure TEXT PRIMARY KEY, pool BLOB NOT NULL);

CREATE TABLE people (person INTEGER PRIMARY KEY, last_ms INTEGER NOT NULL, applicant_id TEXT NOT NULL);

-- `bins` holds a byte for each field or feature of `bundle`'s reference. `fields` has the values, as sent, of
-- those fields that the bundle or the policy reads. No other value is stored.
CREATE TABLE applications (
    person INTEGER, time INTEGER, application_id TEXT, event_id TEXT, arrived_ms INTEGER, bundle TEXT, bins BLOB,
    fields TEXT,
    PRIMARY KEY (person, event_id)
) WITHOUT ROWID;
CREATE INDEX applications_by_time ON applications (time);

CREATE TABLE outcomes (
    person INTEGER, time INTEGER, application_id TEXT, event_id TEXT, outcome TEXT, period INTEGER,
    decided_by TEXT, reason TEXT, days_past_due REAL,
    PRIMARY KEY (person, event_id)
) WITHOUT ROWID;

CREATE TABLE credit_scores (
    person INTEGER, time INTEGER, application_id TEXT, id TEXT, arrived_ms INTEGER, bundle TEXT, bins BLOB,
    p_approve REAL, p_draw REAL, p_default REAL,
    credit REAL, draw_30 REAL, draw_90 REAL, mob1 REAL, mob3 REAL, mob6 REAL,
    decision TEXT, rule TEXT, reasons TEXT, revision INTEGER NOT NULL, input_issues TEXT NOT NULL,
    -- `default_target` is the one that `p_default` is of, which may be none of the above.
    points REAL, terms TEXT, default_target TEXT,
    UNIQUE (person, id)
);
CREATE INDEX credit_scores_by_time ON credit_scores (time);
CREATE INDEX referrals ON credit_scores (person) WHERE decision = 'refer';

CREATE TABLE dropoff_scores (
    person INTEGER, time INTEGER, application_id TEXT, step INTEGER, bundle TEXT, p_dropoff REAL, action TEXT,
    -- True for at most one step of a journey, each with the same chance: an independent sample of all steps.
    picked INTEGER,
    PRIMARY KEY (person, application_id, step, time)
) WITHOUT ROWID;
CREATE INDEX picked_steps_by_time ON dropoff_scores (time) WHERE picked;

-- From `activity`, since only a journey's first actions are scored: its last action, and in `reached` the time at which
-- it first came to each.
CREATE TABLE journeys (
    person INTEGER, time INTEGER, application_id TEXT, event_id TEXT, action TEXT, reached TEXT,
    UNIQUE (person, application_id)
);

CREATE TABLE interventions (
    person INTEGER, time INTEGER, application_id TEXT, id TEXT, rule TEXT, channel TEXT, status TEXT, reason TEXT,
    -- From the dispatcher's last receipt, if there is one.
    delivery TEXT, delivery_reason TEXT, delivery_time INTEGER,
    PRIMARY KEY (person, id)
) WITHOUT ROWID;
CREATE INDEX interventions_by_time ON interventions (time);
CREATE INDEX interventions_to_send ON interventions (id) WHERE status = 'send';
