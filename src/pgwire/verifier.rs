//! Decides whether to trust a server's certificate.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::certificate::Certificate;

const MAX_INTERMEDIATES: u8 = 6;

#[derive(Debug)]
pub struct Verifier {
    /// `None` accepts any certificate whose key the server holds.
    pub roots: Option<Vec<CertificateDer<'static>>>,
    /// The name that the certificate must carry.
    pub host: Option<String>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// Follows the chains that rustls refuses for the form of the server's certificate. It uses no
    /// certificate that sets conditions: those are left to rustls.
    fn has_plain_chain(
        &self,
        server: &Certificate,
        intermediates: &[Certificate],
        roots: &[Certificate],
        now: UnixTime,
    ) -> bool {
        let usable = |certificate: &Certificate| {
            certificate.is_current(now) && certificate.is_unconditional()
        };
        if !usable(server) {
            return false;
        }
        if roots.contains(server) {
            return true;
        }
        let mut subject = server;
        for below in 0..=MAX_INTERMEDIATES {
            let issued = |issuer: &Certificate| {
                usable(issuer) && issuer.issued(subject, self.algorithms.all)
            };
            if roots.iter().any(|root| (root.may_issue(below) || root.is_v1_root()) && issued(root))
            {
                return true;
            }
            match intermediates.iter().find(|issuer| issuer.may_issue(below) && issued(issuer)) {
                Some(issuer) => subject = issuer,
                None => break,
            }
        }
        false
    }

    fn check_web_chain(
        &self,
        server: &CertificateDer,
        intermediates: &[CertificateDer],
        roots: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        // rustls would let any root issue, even an expired one or a single server's.
        let is_authority =
            |root: Certificate| root.is_current(now) && (root.may_issue(0) || root.is_v1_root());
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(
            roots.iter().filter(|root| Certificate::parse(root).is_ok_and(is_authority)).cloned(),
        );
        let server = ParsedCertificate::try_from(server)?;
        verify_server_cert_signed_by_trust_anchor(
            &server,
            &store,
            intermediates,
            now,
            self.algorithms.all,
        )
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        server_der: &CertificateDer,
        intermediates_der: &[CertificateDer],
        _: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots_der) = &self.roots else {
            return Ok(ServerCertVerified::assertion());
        };
        let server = Certificate::parse(server_der)?;
        if !server.is_current(now) {
            return Err(CertificateError::Expired.into());
        }
        let [intermediates, roots] = [intermediates_der, roots_der]
            .map(|list| list.iter().flat_map(|der| Certificate::parse(der)).collect::<Vec<_>>());
        let plain = self.has_plain_chain(&server, &intermediates, &roots, now);
        if !plain && self.check_web_chain(server_der, intermediates_der, roots_der, now).is_err() {
            return Err(CertificateError::UnknownIssuer.into());
        }
        // rustls holds only the alternative names to an authority's name constraints.
        if self.host.as_ref().is_some_and(|host| !server.names(host, plain)) {
            return Err(CertificateError::NotValidForName.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        server: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let server = Certificate::parse(server)?;
        let mut offered =
            self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        if !offered.any(|(_, algorithms)| server.signed(message, signed.signature(), algorithms)) {
            return Err(CertificateError::BadSignature.into());
        }
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        server: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = Certificate::parse(server)?.public_key()?;
        verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
