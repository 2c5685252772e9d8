//! Turns libpq's `ssl*` options and files into a TLS session.

use std::fmt::Display;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use rustls::Error::InvalidCertificate;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{CertificateError, ClientConfig, ClientConnection};

use super::certificate::Certificate;
use super::verifier::Verifier;
use super::{ConnInfo, PgError};

pub fn session(info: &ConnInfo, host: &str) -> Result<ClientConnection, PgError> {
    let provider = crypto_provider();
    let verifier = Verifier {
        roots: roots(info)?,
        host: (info.ssl_mode() == "verify-full").then(|| host.into()),
        algorithms: provider.signature_verification_algorithms,
    };
    let mut versions = Vec::new();
    versions.extend((info.option("ssl_max_protocol_version") != Some("TLSv1.2")).then_some(&TLS13));
    versions.extend((info.option("ssl_min_protocol_version") != Some("TLSv1.3")).then_some(&TLS12));
    let identity = identity(info, &provider)?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions)
        .map_err(|_| {
            PgError::Auth("ssl_min_protocol_version is above ssl_max_protocol_version".into())
        })?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        Some(identity) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"postgresql".into()];
    // The name serves only for SNI, and rustls sends none for an address.
    let name =
        ServerName::try_from(host.to_owned()).ok().filter(|_| info.option("sslsni") != Some("0"));
    let name = name.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    Ok(ClientConnection::new(Arc::new(config), name).map_err(io::Error::other)?)
}

/// `Auth` if the certificate is not trusted, and `Protocol` if the two sides cannot agree.
pub fn explain_failed_handshake(error: io::Error, host: &str) -> PgError {
    let Some(cause) = error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>())
    else {
        return error.into();
    };
    let problem = match cause {
        InvalidCertificate(CertificateError::UnknownIssuer) => {
            "was not issued for a server by a current, trusted authority; point sslrootcert at \
             the authority's certificate"
        }
        InvalidCertificate(CertificateError::Expired) => {
            "has expired or is not yet valid; renew it, or correct the clock"
        }
        InvalidCertificate(CertificateError::NotValidForName) => {
            "is for another name; connect by that name, or add this one to its subjectAltName"
        }
        other => {
            return PgError::Protocol(format!(
                "TLS with {host} failed: {other}. The server needs TLS 1.2 or later and a key of \
                 type RSA (2048 bits or more), P-256, P-384 or Ed25519; sslmode=disable does \
                 without encryption"
            ));
        }
    };
    PgError::Auth(format!("the certificate of {host} {problem}"))
}

/// As in libpq, a root file that exists is used in every mode.
fn roots(info: &ConnInfo) -> Result<Option<Vec<CertificateDer<'static>>>, PgError> {
    if info.option("sslrootcert") == Some("system") {
        return Ok(Some(rustls_native_certs::load_native_certs().certs));
    }
    let file = info.file("sslrootcert", ".postgresql/root.crt").unwrap_or_default();
    if !file.exists() {
        if info.ssl_mode().starts_with("verify-") {
            return Err(unusable(
                &file,
                "there is no such root certificate; set sslrootcert to the authority's file, or to `system`",
            ));
        }
        return Ok(None);
    }
    if let Some(list) = info.file("sslcrl", ".postgresql/root.crl").filter(|list| list.exists()) {
        return Err(unusable(
            &list,
            "revocation lists are not supported, and ignoring one would be unsafe; run walpump with another HOME",
        ));
    }
    certificates(&file).map(Some)
}

fn identity(info: &ConnInfo, provider: &CryptoProvider) -> Result<Option<CertifiedKey>, PgError> {
    let file = info.file("sslcert", ".postgresql/postgresql.crt").unwrap_or_default();
    if !file.exists() || info.option("sslcertmode") == Some("disable") {
        return Ok(None);
    }
    let chain = certificates(&file)?;
    let key_file = info.file("sslkey", ".postgresql/postgresql.key").unwrap_or_default();
    let metadata = fs::metadata(&key_file).map_err(|error| {
        unusable(&key_file, format_args!("{error}; set sslkey to the certificate's key"))
    })?;
    let forbidden_mode = if metadata.uid() == 0 { 0o037 } else { 0o077 };
    if metadata.mode() & forbidden_mode != 0 {
        return Err(unusable(&key_file, "others have access to this private key; chmod 600 it"));
    }
    let bytes = read(&key_file)?;
    let key = PrivateKeyDer::from_pem_slice(&bytes).or_else(|_| PrivateKeyDer::try_from(bytes));
    let key = key.ok().and_then(|key| provider.key_provider.load_private_key(key).ok()).ok_or_else(|| {
        unusable(&key_file, "it must be an unencrypted RSA, P-256, P-384 or Ed25519 key; `openssl pkey` removes a passphrase")
    })?;
    if Certificate::parse(&chain[0]).and_then(|certificate| certificate.public_key()).ok()
        != key.public_key()
    {
        return Err(unusable(
            &key_file,
            format_args!("it is not the key of {}; correct sslkey or sslcert", file.display()),
        ));
    }
    Ok(Some(CertifiedKey::new(chain, key)))
}

/// Never empty.
fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, PgError> {
    let list: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(file)?).collect();
    list.ok().filter(|list| !list.is_empty()).ok_or_else(|| {
        unusable(file, "it must hold certificates in PEM form; `openssl x509` converts them")
    })
}

fn read(file: &Path) -> Result<Vec<u8>, PgError> {
    let bytes = fs::read(file).map_err(|error| unusable(file, error))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn unusable(file: &Path, problem: impl Display) -> PgError {
    PgError::Auth(format!("cannot use \"{}\" for TLS: {problem}", file.display()))
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but needs no large C build")]
pub fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
