//! The checksum of a whole object, where a store's headers give one.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use crc_fast::CrcAlgorithm;
use http::HeaderMap;
use md5::{Digest, Md5};

enum Hasher {
    Crc(Box<crc_fast::Digest>),
    Md5(Md5),
    Sha(aws_lc_rs::digest::Context),
}

pub(super) struct Checksum {
    name: &'static str,
    expected: Vec<u8>,
    hasher: Hasher,
}

impl Checksum {
    /// The cheapest that the headers offer.
    pub(super) fn offered(headers: &HeaderMap) -> Option<Self> {
        let header = |name: &str| headers.get(name)?.to_str().ok();
        // One of a multipart upload's parts ends in -N, which is no base64.
        let amazon = |name| {
            header(&format!("x-amz-checksum-{name}"))
                .filter(|_| header("x-amz-checksum-type") != Some("COMPOSITE"))
        };
        let google = |name| {
            let lists = headers.get_all("x-goog-hash").iter().filter_map(|list| list.to_str().ok());
            lists.flat_map(|list| list.split(',')).find_map(|hash| hash.trim().strip_prefix(name))
        };
        let decoded = |text: Option<&str>| STANDARD.decode(text?).ok();
        let is_plain = header("x-amz-server-side-encryption").is_none_or(|kind| kind == "AES256")
            && header("x-amz-server-side-encryption-customer-algorithm").is_none()
            && header("x-amz-storage-class") != Some("EXPRESS_ONEZONE")
            && header("x-goog-generation").is_none();
        let etag = header("etag").filter(|_| is_plain).and_then(|etag| from_hex(etag.trim_matches('"')));
        // rclone records the MD5 that a multipart upload's ETag lacks.
        let md5 = decoded(google("md5=")).or(etag).or_else(|| decoded(header("x-amz-meta-md5chksum")));

        let crc = |algorithm| Hasher::Crc(crc_fast::Digest::new(algorithm).into());
        let sha256 = Hasher::Sha(aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256));
        let offers = [
            ("CRC32C", 4, decoded(google("crc32c=").or(amazon("crc32c"))), crc(CrcAlgorithm::Crc32Iscsi)),
            ("CRC64NVME", 8, decoded(amazon("crc64nvme")), crc(CrcAlgorithm::Crc64Nvme)),
            ("CRC32", 4, decoded(amazon("crc32")), crc(CrcAlgorithm::Crc32IsoHdlc)),
            ("SHA-256", 32, decoded(amazon("sha256")), sha256),
            ("MD5", 16, md5, Hasher::Md5(Md5::new())),
        ];
        offers.into_iter().find_map(|(name, length, expected, hasher)| {
            Some(Self { name, expected: expected.filter(|sum| sum.len() == length)?, hasher })
        })
    }

    pub(super) fn update(&mut self, bytes: &[u8]) {
        match &mut self.hasher {
            Hasher::Crc(crc) => crc.update(bytes),
            Hasher::Md5(md5) => md5.update(bytes),
            Hasher::Sha(sha) => sha.update(bytes),
        }
    }

    pub(super) fn verify(self) -> Result<(), String> {
        let mut actual = match self.hasher {
            Hasher::Crc(crc) => crc.finalize().to_be_bytes().to_vec(),
            Hasher::Md5(md5) => md5.finalize().to_vec(),
            Hasher::Sha(sha) => sha.finish().as_ref().to_vec(),
        };
        // Every CRC comes as 64 bits.
        actual.drain(..actual.len().saturating_sub(self.expected.len()));
        if actual == self.expected {
            return Ok(());
        }
        let [actual, expected] = [actual, self.expected].map(|sum| STANDARD.encode(sum));
        Err(format!("what arrived has the {} {actual}, and the store says {expected}", self.name))
    }
}

/// Only an MD5's 32 digits.
fn from_hex(digits: &str) -> Option<Vec<u8>> {
    u128::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 32).map(|sum| sum.to_be_bytes().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MD5_ETAG: (&str, &str) = ("etag", "\"25f9e794323b453885f5181f1b624d0b\"");

    fn check(headers: &[(&'static str, &str)], content: &[u8]) -> Option<(&'static str, bool)> {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let mut checksum = Checksum::offered(&headers.collect())?;
        content.chunks(4).for_each(|chunk| checksum.update(chunk));
        Some((checksum.name, checksum.verify().is_ok()))
    }

    /// Each algorithm's published check value.
    #[test]
    fn every_kind_passes_the_right_bytes_and_no_others() {
        for (name, header) in [
            ("CRC32C", ("x-goog-hash", "md5=JfnnlDI7RTiF9RgfG2JNCw==, crc32c=4waSgw==")),
            ("CRC32C", ("x-amz-checksum-crc32c", "4waSgw==")),
            ("CRC32", ("x-amz-checksum-crc32", "y/Q5Jg==")),
            ("CRC64NVME", ("x-amz-checksum-crc64nvme", "rosUhgp5mIg=")),
            ("SHA-256", ("x-amz-checksum-sha256", "FeKw08M4keuw8e9gnsQZQgwg4yDOlMZfvIwzEkSOsiU=")),
            ("MD5", ("x-amz-meta-md5chksum", "JfnnlDI7RTiF9RgfG2JNCw==")),
            ("MD5", MD5_ETAG),
        ] {
            assert_eq!(check(&[header], b"123456789"), Some((name, true)), "{header:?}");
            assert_eq!(check(&[header], b"123456780"), Some((name, false)), "{header:?}");
        }
    }

    #[test]
    fn what_is_no_checksum_of_the_whole_is_not_taken_for_one() {
        for headers in [
            &[("etag", "\"25f9e794323b453885f5181f1b624d0b-3\"")][..],
            &[MD5_ETAG, ("x-amz-server-side-encryption", "aws:kms")],
            &[MD5_ETAG, ("x-amz-server-side-encryption-customer-algorithm", "AES256")],
            &[("x-amz-checksum-crc32c", "4waSgw==-3")],
            &[("x-amz-checksum-crc32c", "4waSgw=="), ("x-amz-checksum-type", "COMPOSITE")],
        ] {
            assert_eq!(check(headers, b""), None, "{headers:?}");
        }
    }
}
