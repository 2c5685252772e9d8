/*
 * Two things that SQL cannot do on a standby. A standby cannot create functions
 * either, so both are reached through settings.
 *
 *   walpump.xids = '750,751'   queries see committed rows plus the work of these
 *                              xids. Replay must stand still meanwhile.
 *   walpump.raw_arrays = on    anyarray results come as their stored bytes.
 *   SHOW walpump.batch         prints the values in the CopyData message that
 *                              follows the query, each as a CopyData message.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

PG_MODULE_MAGIC;
PGDLLEXPORT void _PG_init(void);

/* From libpq/libpq.h, which would need the headers of OpenSSL and Kerberos. */
extern void pq_startmsgread(void);
extern int	pq_getbyte(void);
extern int	pq_getmessage(StringInfo s, int maxlen);

static char *xids_setting;
static bool raw_arrays_setting;
static bool batch_setting;

/* The last snapshot built, which serves every query of a hold. */
static MemoryContext kept_context;
static SnapshotData kept;
static char *kept_xids;
static XLogRecPtr kept_lsn;

/*
 * In a historic snapshot, xip lists the xids to treat as committed, and pg_xact
 * decides below xmin. Such a snapshot sets no hint bits.
 */
static SnapshotData
build_snapshot(const char *xids)
{
	SnapshotData snapshot = {.snapshot_type = SNAPSHOT_HISTORIC_MVCC, .takenDuringRecovery = true};
	TransactionId *visible = palloc(sizeof(TransactionId) * (strlen(xids) / 2 + 1));
	size_t		count = 0;
	char	   *end;

	snapshot.xmin = snapshot.xmax = ReadNextTransactionId();
	for (const char *next = xids; *next; next = end + (*end == ','))
	{
		TransactionId xid = strtoul(next, &end, 10);

		if (end == next || !TransactionIdIsNormal(xid))
			elog(ERROR, "walpump.xids: no transaction id at \"%s\"", next);
		/* One that replay has not met has written nothing here. */
		if (!TransactionIdPrecedes(xid, snapshot.xmax) || TransactionIdDidAbort(xid))
			continue;
		if (TransactionIdPrecedes(xid, snapshot.xmin))
			snapshot.xmin = xid;
		visible[count++] = xid;
	}
	visible = repalloc(visible, sizeof(TransactionId) * (count + (snapshot.xmax - snapshot.xmin)));
	for (TransactionId xid = snapshot.xmin; xid != snapshot.xmax; xid++)
	{
		CHECK_FOR_INTERRUPTS();
		if (TransactionIdIsNormal(xid) && TransactionIdDidCommit(xid))
			visible[count++] = xid;
	}
	qsort(visible, count, sizeof(TransactionId), xidComparator);
	snapshot.xip = visible;
	snapshot.xcnt = count;
	return snapshot;
}

static Snapshot
writers_snapshot(void)
{
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);

	if (kept_xids == NULL || kept_lsn != replayed || strcmp(kept_xids, xids_setting) != 0)
	{
		MemoryContext caller = MemoryContextSwitchTo(kept_context);

		kept_xids = NULL;
		MemoryContextReset(kept_context);
		kept = build_snapshot(xids_setting);
		kept_lsn = replayed;
		kept_xids = pstrdup(xids_setting);
		MemoryContextSwitchTo(caller);
	}
	/* This makes a copy. */
	return RegisterSnapshot(&kept);
}

static void
start_executor(QueryDesc *query, int flags)
{
	bool		in_flight = *xids_setting != '\0';

	if (in_flight)
	{
		Snapshot	snapshot;

		/* A worker would restore the snapshot as plain MVCC, and set wrong hint bits. */
		if (!RecoveryInProgress() || query->plannedstmt->parallelModeNeeded)
			elog(ERROR, "walpump.xids needs a standby and a serial plan");
		snapshot = writers_snapshot();
		UnregisterSnapshot(query->snapshot);
		query->snapshot = snapshot;
		PushActiveSnapshot(snapshot);
	}
	standard_ExecutorStart(query, flags);
	if (in_flight)
		PopActiveSnapshot();
	for (int i = 0; raw_arrays_setting && i < query->tupDesc->natts; i++)
		if (TupleDescAttr(query->tupDesc, i)->atttypid == ANYARRAYOID)
			TupleDescAttr(query->tupDesc, i)->atttypid = BYTEAOID;
}

/* Reads a library and a symbol, and finds the function without the catalog. */
static void
read_function(StringInfo batch, FmgrInfo *function)
{
	const char *library = pq_getmsgrawstring(batch);
	const char *symbol = pq_getmsgrawstring(batch);

	if (*library == '\0')
	{
		Oid			builtin = fmgr_internal_function(symbol);

		if (!OidIsValid(builtin))
			ereport(ERROR, errcode(ERRCODE_UNDEFINED_FUNCTION),
					errmsg("there is no built-in function \"%s\"", symbol));
		fmgr_info(builtin, function);
		return;
	}
	/* The first load also runs the library's _PG_init. */
	*function = (FmgrInfo) {
		.fn_addr = (PGFunction) load_external_function(library, symbol, true, NULL),
		.fn_nargs = 1,
		.fn_strict = true,
		.fn_mcxt = CurrentMemoryContext,
	};
}

/* Reads typlen, typbyval, a size and that many bytes, into aligned memory. */
static Datum
read_datum(StringInfo batch)
{
	int16		length = (int16) pq_getmsgint(batch, 2);
	bool		by_value = pq_getmsgbyte(batch);
	int			size = (int) pq_getmsgint(batch, 4);
	const char *bytes = pq_getmsgbytes(batch, size);
	int			header = length == -1 ? VARHDRSZ : 0;
	char	   *datum = palloc0(header + size + 1);

	if (length >= 0 && size != length)
		ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("a value has %d bytes, but its type has %d", size, length));
	if (length == -1)
		SET_VARSIZE(datum, header + size);
	memcpy(datum + header, bytes, size);
	return fetch_att(datum, by_value, length);
}

/*
 * Quoting and parsing a batch as SQL would cost more than printing it. If an
 * error comes first, the server's main loop skips the message.
 */
static void
receive_batch(StringInfo batch)
{
	initStringInfo(batch);
	HOLD_CANCEL_INTERRUPTS();
	pq_startmsgread();
	if (pq_getbyte() != 'd' || pq_getmessage(batch, MaxAllocSize - 1) != 0)
		ereport(FATAL, errcode(ERRCODE_CONNECTION_FAILURE),
				errmsg("no batch followed SHOW walpump.batch"));
	RESUME_CANCEL_INTERRUPTS();
}

/* A batch is a count, that many functions, then values, each after its function's index. */
static void
print_batch(void)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "walpump value",
												  ALLOCSET_DEFAULT_SIZES);
	StringInfoData batch;
	FmgrInfo   *functions;
	uint32		count;

	receive_batch(&batch);
	count = pq_getmsgint(&batch, 4);
	functions = palloc(sizeof(FmgrInfo) * count);
	for (uint32 i = 0; i < count; i++)
		read_function(&batch, &functions[i]);
	while (batch.cursor < batch.len)
	{
		MemoryContext caller = MemoryContextSwitchTo(scratch);
		uint32		index = pq_getmsgint(&batch, 4);

		CHECK_FOR_INTERRUPTS();
		if (index >= count)
			elog(ERROR, "walpump.batch: function %u of %u", index, count);
		pq_puttextmessage('d', OutputFunctionCall(&functions[index], read_datum(&batch)));
		MemoryContextSwitchTo(caller);
		MemoryContextReset(scratch);
	}
}

/* SET and SHOW take no snapshot, so replay has none to cancel. */
static void
run_utility(PlannedStmt *plan, const char *sql, bool read_only_tree,
			ProcessUtilityContext context, ParamListInfo parameters,
			QueryEnvironment *environment, DestReceiver *destination, QueryCompletion *completion)
{
	Node	   *statement = plan->utilityStmt;

	if (IsA(statement, VariableShowStmt) &&
		strcmp(((VariableShowStmt *) statement)->name, "walpump.batch") == 0)
		print_batch();
	else
		standard_ProcessUtility(plan, sql, read_only_tree, context, parameters, environment,
								destination, completion);
}

/* The shadow's sessions preload nothing, so there are no earlier hooks to call. */
void
_PG_init(void)
{
	DefineCustomStringVariable("walpump.xids", "In-flight xids to treat as committed.", NULL,
							   &xids_setting, "", PGC_SUSET, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("walpump.raw_arrays", "Returns anyarray columns as bytea.", NULL,
							 &raw_arrays_setting, false, PGC_SUSET, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("walpump.batch", "Exists so that SHOW accepts the name.", NULL,
							 &batch_setting, false, PGC_SUSET, 0, NULL, NULL, NULL);
	kept_context = AllocSetContextCreate(TopMemoryContext, "walpump snapshot",
										 ALLOCSET_DEFAULT_SIZES);
	ExecutorStart_hook = start_executor;
	ProcessUtility_hook = run_utility;
}
