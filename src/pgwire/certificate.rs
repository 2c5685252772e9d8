//! Answers questions about one X.509 certificate, including the kinds that PostgreSQL's manual makes
//! and rustls will not parse: version 1, and an authority's certificate used by a server.

use std::net::IpAddr;

use ring::digest::{self, SHA256, SHA384, SHA512};
use rustls::CertificateError;
use rustls::pki_types::{SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::{rfc5280, rfc5912};
use x509_cert::der::{Decode, Encode, EncodeValue};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{
    BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints, SubjectAltName,
};
use x509_cert::spki::AlgorithmIdentifierOwned;
use x509_cert::{TbsCertificate, Version};

pub type Algorithms<'a> = &'a [&'static dyn SignatureVerificationAlgorithm];

#[derive(Debug, PartialEq)]
pub struct Certificate(x509_cert::Certificate);

impl Certificate {
    pub fn parse(der: &[u8]) -> Result<Self, CertificateError> {
        x509_cert::Certificate::from_der(der).map(Self).map_err(|_| CertificateError::BadEncoding)
    }

    pub fn public_key(&self) -> Result<SubjectPublicKeyInfoDer<'static>, CertificateError> {
        let der = self.fields().subject_public_key_info().to_der();
        der.map(Into::into).map_err(|_| CertificateError::BadEncoding)
    }

    pub fn is_current(&self, now: UnixTime) -> bool {
        let validity = self.fields().validity();
        let [from, to] =
            [validity.not_before, validity.not_after].map(|time| time.to_unix_duration().as_secs());
        (from..=to).contains(&now.as_secs())
    }

    /// Whether this certificate's key made `signature` with one of `algorithms`.
    pub fn signed(&self, message: &[u8], signature: &[u8], algorithms: Algorithms) -> bool {
        let key = self.fields().subject_public_key_info();
        algorithms.iter().any(|algorithm| {
            is_algorithm(&key.algorithm, &algorithm.public_key_alg_id())
                && algorithm
                    .verify_signature(key.subject_public_key.raw_bytes(), message, signature)
                    .is_ok()
        })
    }

    pub fn issued(&self, subject: &Self, algorithms: Algorithms) -> bool {
        let (fields, signature) = (subject.fields(), subject.0.signature().raw_bytes());
        let mut named = algorithms
            .iter()
            .filter(|algorithm| is_algorithm(fields.signature(), &algorithm.signature_alg_id()));
        fields.issuer() == self.fields().subject()
            && fields.to_der().is_ok_and(|message| {
                named.any(|&algorithm| self.signed(&message, signature, &[algorithm]))
            })
    }

    /// Whether this is an authority that allows `authorities_below` others between it and a server.
    pub fn may_issue(&self, authorities_below: u8) -> bool {
        let Ok(Some((_, basic))) = self.fields().get_extension::<BasicConstraints>() else {
            return false;
        };
        let usage = self.fields().get_extension::<KeyUsage>();
        basic.ca
            && basic.path_len_constraint.is_none_or(|limit| authorities_below <= limit)
            && usage.is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()))
    }

    /// Version 1 cannot say that it is an authority, so one that the user trusts counts as such.
    pub fn is_v1_root(&self) -> bool {
        self.fields().version() == Version::V1 && self.fields().issuer() == self.fields().subject()
    }

    pub fn constrains_names(&self) -> bool {
        self.extensions().any(|extension| extension.extn_id == NameConstraints::OID)
    }

    /// True if it is good for servers and sets no condition that this file does not check.
    pub fn is_unconditional(&self) -> bool {
        let checked =
            [BasicConstraints::OID, KeyUsage::OID, ExtendedKeyUsage::OID, SubjectAltName::OID];
        let purposes = self.fields().get_extension::<ExtendedKeyUsage>();
        !self.constrains_names()
            && self
                .extensions()
                .all(|extension| !extension.critical || checked.contains(&extension.extn_id))
            && purposes.is_ok_and(|purposes| {
                purposes
                    .is_none_or(|(_, purposes)| purposes.0.contains(&rfc5280::ID_KP_SERVER_AUTH))
            })
    }

    /// libpq's rule: the common name counts only if no alternative name is of the host's kind.
    pub fn names(&self, host: &str, trust_common_name: bool) -> bool {
        let Ok(alternatives) = self.fields().get_extension::<SubjectAltName>() else {
            return false;
        };
        let address = host.parse().ok().map(|address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        });
        let mut use_common_name = trust_common_name;
        for name in alternatives.iter().flat_map(|(_, names)| &names.0) {
            match name {
                GeneralName::DnsName(name) if name_matches(name.as_str(), host) => return true,
                GeneralName::IpAddress(octets) if address.as_deref() == Some(octets.as_bytes()) => {
                    return true;
                }
                GeneralName::DnsName(_) => use_common_name &= address.is_some(),
                GeneralName::IpAddress(_) => use_common_name &= address.is_none(),
                _ => {}
            }
        }
        let common_name = self.fields().subject().common_name().ok().flatten();
        use_common_name && common_name.is_some_and(|name| name_matches(&name.value(), host))
    }

    fn fields(&self) -> &TbsCertificate {
        self.0.tbs_certificate()
    }

    fn extensions(&self) -> impl Iterator<Item = &Extension> {
        self.fields().extensions().into_iter().flatten()
    }
}

/// RFC 5929's `tls-server-end-point`, where the signature's algorithm names a hash that we have.
pub fn end_point_hash(der: &[u8]) -> Option<Vec<u8>> {
    let hash = match Certificate::parse(der).ok()?.0.signature_algorithm().oid {
        rfc5912::MD_5_WITH_RSA_ENCRYPTION
        | rfc5912::SHA_1_WITH_RSA_ENCRYPTION
        | rfc5912::SHA_256_WITH_RSA_ENCRYPTION
        | rfc5912::ECDSA_WITH_SHA_256 => &SHA256,
        rfc5912::SHA_384_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_384 => &SHA384,
        rfc5912::SHA_512_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_512 => &SHA512,
        _ => return None,
    };
    Some(digest::digest(hash, der).as_ref().to_vec())
}

/// rustls gives an identifier as its content, without tag and length.
fn is_algorithm(identifier: &AlgorithmIdentifierOwned, content: &[u8]) -> bool {
    let mut encoded = Vec::new();
    identifier.encode_value(&mut encoded).is_ok() && encoded == content
}

/// A leading `*` stands for exactly one label.
fn name_matches(pattern: &str, host: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !label.is_empty() && !domain.is_empty() && domain.eq_ignore_ascii_case(rest)
        }
        _ => pattern.eq_ignore_ascii_case(host),
    }
}
