"""The full-text index, which no model can describe. It holds words, and no copy of any text."""

from functools import partial
from typing import Any

from django.db import migrations

CREATE = {
    "sqlite": [
        """CREATE VIRTUAL TABLE sotto_app_search USING fts5(
            words, content='', detail=none, columnsize=0, tokenize='porter ascii'
        )""",
    ],
    "postgresql": [
        # English stems, but no stop words: "not" may be what someone is looking for.
        "CREATE TEXT SEARCH DICTIONARY sotto_stem (TEMPLATE = snowball, Language = english)",
        "CREATE TEXT SEARCH CONFIGURATION sotto (COPY = english)",
        "ALTER TEXT SEARCH CONFIGURATION sotto ALTER MAPPING REPLACE english_stem WITH sotto_stem",
        # GIN needs a stored value. As text, a run's stems take 30% less than as a tsvector.
        'ALTER TABLE sotto_app_searchentry ADD COLUMN stems text COLLATE "C"',
        # Without its true cost, the planner would split thousands of rows to avoid the index.
        """CREATE FUNCTION sotto_split(stems text) RETURNS text[]
            LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE COST 200
            AS $$ BEGIN RETURN string_to_array(stems, ' '); END $$""",
        # Every search reads the whole pending list, so it is kept short.
        """CREATE INDEX search_by_word ON sotto_app_searchentry
            USING gin (sotto_split(stems)) WITH (gin_pending_list_limit = 128)""",
        # Django doubles each index of a text column, for LIKE. A digest is only ever matched whole.
        """DROP INDEX IF EXISTS
            sotto_app_message_id_2c360b01_like, sotto_app_message_parent_id_8794f2d8_like,
            sotto_app_run_last_message_id_2259c69e_like, sotto_app_run_setup_id_2bedb7fd_like""",
    ],
}

DROP = {
    "sqlite": ["DROP TABLE sotto_app_search"],
    "postgresql": [
        "ALTER TABLE sotto_app_searchentry DROP COLUMN stems",
        "DROP FUNCTION sotto_split",
        "DROP TEXT SEARCH CONFIGURATION sotto",
        "DROP TEXT SEARCH DICTIONARY sotto_stem",
    ],
}


def execute(statements: dict[str, list[str]], apps: Any, editor: Any) -> None:
    for statement in statements[editor.connection.vendor]:
        editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("sotto_app", "0001_initial")]
    operations = [migrations.RunPython(partial(execute, CREATE), partial(execute, DROP))]
