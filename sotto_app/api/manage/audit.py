"""/api/audit/: the audit log, the latest entry first."""

from rest_framework import generics, serializers

from sotto_app.models import AuditEntry


class AuditEntrySerializer(serializers.ModelSerializer[AuditEntry]):
    changes = serializers.DictField(help_text="By field, its value before and after.")

    class Meta:
        model = AuditEntry
        fields = ("id", "created_at", "source", "actor", "action", "subject", "changes")


class AuditView(generics.ListAPIView[AuditEntry]):
    """Who changed what, through the admin, the API or a command."""

    queryset = AuditEntry.objects.all()
    serializer_class = AuditEntrySerializer
