-- Format 1. `documents.record` is the truth about a run, and the rest serves to find and to count.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    job TEXT NOT NULL,
    run TEXT NOT NULL,
    namespace TEXT NOT NULL,
    name TEXT NOT NULL,
    phase TEXT NOT NULL,
    -- Seconds since 1970.
    ended_at REAL NOT NULL,
    nodes INTEGER NOT NULL,
    machine_seconds REAL NOT NULL,
    running_machine_seconds REAL NOT NULL,
    -- One job's key must not reach another's run by its id.
    UNIQUE (run, job)
);
CREATE INDEX runs_by_time ON runs (ended_at);
CREATE INDEX runs_by_namespace ON runs (namespace, ended_at);
CREATE INDEX runs_by_name ON runs (name, ended_at);
CREATE INDEX runs_by_job ON runs (job, ended_at);
CREATE INDEX runs_unfinished ON runs (ended_at) WHERE phase = 'running';

CREATE TABLE documents (
    id INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    brief TEXT NOT NULL,
    record TEXT NOT NULL
);

-- `at`, `text` and `machine` are those of the last.
CREATE TABLE incidents (
    id INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    node TEXT NOT NULL,
    kind TEXT NOT NULL,
    count INTEGER NOT NULL,
    at REAL NOT NULL,
    text TEXT NOT NULL,
    machine INTEGER,
    PRIMARY KEY (id, node, kind)
) WITHOUT ROWID;

-- How many runs came to each node on each day since 1970.
CREATE TABLE visits (
    day INTEGER NOT NULL,
    namespace TEXT NOT NULL,
    node TEXT NOT NULL,
    runs INTEGER NOT NULL,
    PRIMARY KEY (day, namespace, node)
) WITHOUT ROWID;
