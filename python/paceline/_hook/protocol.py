"""What the hook and the agent say to each other. The agent's build script reads this file."""


class Slot:
    """The places of the numbers in a process's page of shared memory."""

    REQUEST = 0
    RANK = 1
    EXPECTS_STEPS = 2
    IS_RELATIVE = 3
    IS_ON_GPU = 4
    IS_FINAL = 5
    STEPS_MADE = 6
    FIRST_STEP = 7
    STEP = 8
    TOTAL_STEPS = 9
    BAD_LOSS_STEP = 10
    FIRST_STEP_AT = 11
    STEP_AT = 12
    EVALUATED_AT = 13
    ACTIVE_AT = 14
    GROUP_COUNT = 15
    LISTENS_AMONG = 16
    BOUNDARY = 17
    LACKS_ROOM = 18
    SETTLED = 19
    SETTLED_STEP = 20
    SAVE_SECONDS = 21
    IS_SAVE_MEASURED = 22
    SAVED_AT = 23
    # Which save is under way, and until when a stop should wait for it.
    SAVE = 24
    SAVING_UNTIL = 25
    # The agent writes these six. The first four are its request to save.
    SAVE_REQUEST = 26
    PURPOSE = 27
    DECISION = 28
    IS_RELEASED = 29
    # After that moment, the job may have gone on without this machine.
    IN_CONTACT_UNTIL = 30
    # The answer to REVIEW: one more than the step that the process resumes from.
    REVIEWED = 31
    # The rank would save alone after a fault, the agent asks it to, and it is at it.
    CAN_RESCUE = 32
    RESCUE_REQUEST = 33
    IS_RESCUING = 34
    # The share of the time in which some rank would outlive any one fault, and save.
    COVERED = 35
    # With a request, the agent writes how many bytes of memory are free for each rank.
    SPARE_MEMORY = 36
    # SIGTERM does not end it, and how many saves are under way that need every rank to finish.
    IGNORES_SIGTERM = 37
    JOINT_SAVES = 38
    # For each of 16 steps, the rank's own work on its GPU.
    GPU_TIMINGS = 39
    # For each of 64 steps: its time, the rank's own part of that, its wait for data, and what is
    # left of its own part beside that wait and the forward and backward passes.
    TIMINGS = 55
    # For each group: its id, its size, and how many collectives this rank has entered.
    GROUPS = 311


class News:
    """The kinds of message on the pipe to the agent."""

    OUTERMOST = "outermost"
    WORKER = "worker"
    DESCENDANT = "descendant"
    RUNS = "runs"
    JOINED = "joined"
    STEPPED = "stepped"
    LEFT = "left"
    TRACEBACK = "traceback"
    RAISED = "raised"
    EXITS = "exits"
    STATUS = "status"
    EXECS = "execs"
    MADE = "made"
    REMOVES = "removes"
    PAGE = "page"
    CANNOT = "cannot"
    FEATURE = "feature"
    CLUE = "clue"
    JOURNAL = "journal"
    REVIEW = "review"
    UNREADABLE = "unreadable"
    OVERTAKEN = "overtaken"
    RESUMES = "resumes"
    LISTENS = "listens"
    REPEATS = "repeats"
    REFUSES = "refuses"
    FACT = "fact"
    SAYS = "says"
    WARNS = "warns"
    SUCCEEDS = "succeeds"
    SERVES = "serves"
    PARKED = "parked"
    COLD = "cold"


class Feature:
    """What `agent status` says the hook can do."""

    COUNT_STEPS = "count steps"
    NAME_COLLECTIVES = "name collectives"
    TIME_THE_GPU = "time the GPU"
    CHECK_THE_TRAINING = "check the training"
    GUARD_SAVES = "guard saves"
    SAVE_ON_REQUEST = "save on request"
    SAVE_AFTER_A_CRASH = "save after a crash"
    RESTART_WARM = "restart warm"
