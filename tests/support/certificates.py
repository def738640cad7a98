import ssl
from typing import NamedTuple

import trustme


class Files(NamedTuple):
    ca: str
    cert: str
    key: str

    @classmethod
    def issue(cls, folder):
        folder.mkdir(exist_ok=True)
        files, authority = cls(*(str(folder / name) for name in cls._fields)), trustme.CA()
        leaf = authority.issue_cert("127.0.0.1")
        for blob, path in zip((authority.cert_pem, leaf.cert_chain_pems[0], leaf.private_key_pem), files, strict=True):
            blob.write_to_path(path)
        return files

    def listening(self, **more):
        return {"cert": self.cert, "key": self.key, **more}

    def client(self):
        return ssl.create_default_context(cafile=self.ca)
