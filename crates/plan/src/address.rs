//! Addresses as people write them.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::parse;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// A name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
}

impl HostPort {
    /// `HOST`, `HOST:PORT`, `[IPV6]`, `[IPV6]:PORT` or a bare IPv6 address.
    pub fn parse(value: &str, default_port: u16) -> Result<Self, String> {
        if value.contains("://") {
            return Err("expected HOST or HOST:PORT, with no scheme".into());
        }
        let (host, port) = match value.rsplit_once(':') {
            Some((host, port)) if ip(value).is_err() => (host, parse::port(port)?),
            _ => (value, default_port),
        };
        let is_name =
            !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        match ip(host) {
            Ok(address) => Ok(Self { host: address.to_string(), port }),
            Err(_) if is_name => Ok(Self { host: host.into(), port }),
            Err(_) => Err("expected HOST or HOST:PORT".into()),
        }
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.ip().is_some_and(|address| address.is_loopback())
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip() {
            Some(address) => SocketAddr::new(address, self.port).fmt(f),
            None => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// An IP address, with or without brackets.
pub fn ip(value: &str) -> Result<IpAddr, String> {
    let parsed = match value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(inner) => inner.parse::<Ipv6Addr>().map(IpAddr::from),
        None => value.parse(),
    };
    parsed.map(|address| address.to_canonical()).map_err(|_| "expected an IP address".into())
}

/// An address that peers can dial.
pub fn advertised(value: &str) -> Result<IpAddr, String> {
    match ip(value)? {
        address if address.is_unspecified() => {
            Err("peers cannot dial that; give this pod's own address".into())
        }
        address => Ok(address),
    }
}

/// Where to listen: `IP:PORT`, or `:PORT` or `PORT` for every address. Port 0 is any free one.
pub fn listen(value: &str) -> Result<SocketAddr, String> {
    let everywhere =
        value.strip_prefix(':').unwrap_or(value).parse().map(|port| (Ipv6Addr::UNSPECIFIED, port).into());
    let exact = value.replace("localhost:", "127.0.0.1:").parse();
    everywhere.ok().or(exact.ok()).ok_or_else(|| "expected IP:PORT, or :PORT for every address".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_read_with_and_without_ports_and_brackets() {
        for (text, expected) in [
            ("j-0.ns.svc", "j-0.ns.svc:9"),
            ("10.0.0.1:80", "10.0.0.1:80"),
            ("::1", "[::1]:9"),
            ("[fd00::1]", "[fd00::1]:9"),
            ("[fd00::1]:80", "[fd00::1]:80"),
        ] {
            assert_eq!(HostPort::parse(text, 9).unwrap().to_string(), expected);
        }
        for text in ["", ":80", "a:", "a:0", "a:99999", "a b", "tcp://a:1", "[a]:1", "$(LEADER)"] {
            assert!(HostPort::parse(text, 9).is_err(), "{text}");
        }
    }

    #[test]
    fn whatever_is_accepted_reads_back_the_same() {
        let mut rng = fastrand::Rng::with_seed(4);
        let pieces = ["a", "1", "80", ":", "::", "[", "]", ".", "10.0.0.1", "fd00", "-", "é", " "];
        let mut accepted = 0;
        for _ in 0..50_000 {
            let text: String = (0..rng.usize(..7)).filter_map(|_| rng.choice(pieces)).collect();
            if let Ok(parsed) = HostPort::parse(&text, 9) {
                accepted += 1;
                assert_eq!(HostPort::parse(&parsed.to_string(), 1), Ok(parsed), "{text}");
            }
        }
        assert!(accepted > 1000);
    }

    #[test]
    fn a_bare_port_listens_everywhere() {
        assert_eq!(listen(":80"), listen("[::]:80"));
        assert_eq!(listen("80"), listen("[::]:80"));
        assert_eq!(listen("localhost:80"), listen("127.0.0.1:80"));
        assert!(listen("10.0.0.1").is_err());
    }
}
