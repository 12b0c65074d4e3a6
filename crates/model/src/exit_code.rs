//! The codes that Paceline itself chooses. docs/exit-codes.md explains them.

pub const SUCCESS: u8 = 0;
pub const FAILURE: u8 = 1;
pub const BAD_SETTINGS: u8 = 2;
pub const NEVER_CAME: u8 = 124;
pub const CANCELLED_FOR_KUBEFLOW: u8 = 125;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;
pub const CANCELLED: u8 = 130;
pub const SUPERSEDED: u8 = 143;
