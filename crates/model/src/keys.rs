//! While a key is being changed, a token has several: `NEW,previous=OLD`. Two tokens agree if they share one.

/// No ordinary secret has this in it, as one may have a comma or a line break.
pub const SEPARATOR: &str = ",previous=";
/// It also bounds the work that a stranger's token can cause.
pub const MOST: usize = 4;

/// The current key comes first.
pub fn of(token: &str) -> impl Iterator<Item = &str> {
    token.split(SEPARATOR).map(str::trim).take(MOST)
}
