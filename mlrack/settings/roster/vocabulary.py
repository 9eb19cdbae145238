"""List the words with which learning platforms and people write headings and roles."""

import re

from mlrack.settings.members import Role


def lowercase_alphanumerics(text: str) -> str:
    """Return the text in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", text).lower()


def _words(listing: str) -> frozenset[str]:
    return frozenset(map(lowercase_alphanumerics, listing.split(",")))


#: The headings of a list that was written for mlrack, and not exported from a learning platform.
OWN_HEADINGS = {
    "team": _words("team, team name, teams"),
    "email": _words("email, email address, mail, emails"),
    "user": _words("user, user name, member"),
    "role": _words("role, roles, access, access level, permission, permissions, rights"),
}
#: The headings of columns in which a platform writes one group, whatever marks its name has.
ONE_GROUP_HEADINGS = _words("group name, group code, group title")
#: The headings of columns in which Canvas writes several sections as "A, B, and C".
SECTION_HEADINGS = _words("section, sections")

_GROUP = _words(
    """group, groups, group name, group title, group memberships, project group, lab group, gruppe,
    gruppen, gruppenname, gruppenmitgliedschaften, groupe, groupes, équipe, grupo, grupos, equipo,
    equipe, gruppo, gruppi, groep, groepen, grupp, grupper, grupa, grupy, skupina, skupiny, ryhmä,
    ryhmät, grup, gruplar, группа, группы, група, групи, 小组, 分组, 组, 组别, 团队,
    群組, 分組, 小組, グループ, チーム, 그룹, 모둠, 팀"""
)
#: The headings of a division that is wider than a group. It gives the teams if nothing else does.
CLASS_HEADINGS = SECTION_HEADINGS | _words("class, klasse, 班级, 班級, クラス, 분반")
#: A heading that a teacher may have given to a set of groups, and not to a column of grades.
GROUP_SET_HEADING = re.compile(r"(?!.*(score|points|grade|\d{4})).*(gro?up|team|组|그룹|팀)")
_EMAIL = _words(
    """student email, member email, user email, e-mail-adresse, mailadresse, e-mailadres, courriel,
    adresse de courriel, adresse e-mail, correo, correo electrónico, dirección de correo,
    dirección de correo electrónico, dirección email, endereço de e-mail, indirizzo email, e-post,
    e-postadress, e-postadresse, adres e-mail, e-mailová adresa, sähköposti, sähköpostiosoite,
    e-posta, e-posta adresi, электронная почта, адрес электронной почты, електронна пошта, 邮箱,
    电子邮箱, 电子邮件, 电子邮件地址, email地址, 電子郵件, 電子郵件信箱,
    メール, メールアドレス, 이메일, 이메일 주소"""
)
_USER = _words(
    """login, login id, sis login id, netid, benutzername, anmeldename, nom d'utilisateur,
    identifiant, usuario, nombre de usuario, nome de usuário, nome utente, gebruikersnaam, логин,
    用户名, ユーザ名, ユーザー名, 사용자 아이디"""
)
_ROLE = _words(
    """role/status, course role, member role, user role, enrollment type, rolle, rollen,
    rolle/status, rôle, rôles, rol, papel, papéis, ruolo, ruoli, roll, roller, rola, rooli, roolit,
    роль, роли, 角色, ロール, 役割, 역할"""
)
STATUS_HEADINGS = _words(
    """status, availability, available, enrollment status, enrolment status, enrollment state,
    verfügbarkeit, statut, estado, stato, статус, 状态, 상태"""
)
#: The headings of each column, best first. A worse heading counts only if no better one is there.
HEADINGS = {
    "team": (OWN_HEADINGS["team"], _GROUP, _words("group code"), CLASS_HEADINGS),
    "email": (OWN_HEADINGS["email"], _EMAIL),
    "user": (OWN_HEADINGS["user"], _USER),
    "role": (OWN_HEADINGS["role"], _ROLE),
    "status": (STATUS_HEADINGS,),
}
#: A part of the headings that are not read as the column of roles, and still suggest one.
ROLE_HEADING = re.compile(
    r"role|rôle|(?<!kont)rolle|角色|ロール|역할|permission|privilege|berechtigung|zugriffsrecht"
    r"|^(zugriff|rechte|funktion|function|fonction|función|accès|acceso)$"
    r"|(access|user|member|participant)type"
)
#: A part of the headings of columns that are known to hold no roles.
NOT_A_ROLE_HEADING = re.compile(
    r"^(?!.*(role|rôle|rolle|角色)).*"
    r"(name|^nom|prénom|apellido|naam|cognome|sobrenome|имя|фамилия|名|姓|이름|^성$|^student$|id$"
    r"|section|institution|department|endoflineindicator)"
)

_TEACHER = _words(
    """teacher, editing teacher, instructor, lecturer, professor, manager, administrator,
    course administrator, group administrator, trainer, trainer/in, lehrer, lehrer/in, lehrkraft,
    dozent, dozent/in, kursadministrator, kursadministration, gruppenadministrator, enseignant,
    profesor, docente, docent, преподаватель, учитель, 教师, 老师, 教師, 교수, 교수자, 선생님"""
)
_ASSISTANT = _words(
    """ta, teaching assistant, assistant, tutor, tutor/in, course tutor, kurstutor, tuteur,
    non-editing teacher, trainer/in ohne bearbeitungsrecht, enseignant non éditeur,
    profesor sin permiso de edición, ассистент, 助教, 조교"""
)
_GRADER = _words("grader, marker")
_STUDENT = _words(
    """student, learner, participant, member, course member, group member, student/in, studierende,
    studierende/r, teilnehmer, teilnehmer/in, mitglied, kursmitglied, gruppenmitglied, étudiant,
    étudiante, estudiante, alumno, estudante, aluno, studente, студент, 学生, 學生, 학생"""
)
_VIEWER = _words(
    """view, viewer, view only, read, read only, auditor, guest, observer, reader, gast, gasthörer,
    beobachter, invité, invitado, гость, 访客, 旁听, ゲスト, 청강생"""
)
_NOT_ENROLLED = _words(
    """waiting list, on waiting list, waitlist, waitlisted, subscriber, applicant, warteliste,
    auf warteliste, auf der warteliste, no roles, keine rollen"""
)
_WORDS_BY_ROLE: dict[Role | None, frozenset[str]] = {
    "admin": _words("owner, admin") | _TEACHER,
    "edit": _words("edit, editor, write, read/write") | _ASSISTANT | _STUDENT,
    "view": _VIEWER | _GRADER,
    None: _NOT_ENROLLED,
}
#: The role that each word stands for. None means that the person gets no access.
ROLES = {word: role for role, words in _WORDS_BY_ROLE.items() for word in words}
#: The roles of people who may stay in a team from one class to the next.
STAFF = _TEACHER | _ASSISTANT | _GRADER
#: Words that, in an ignored column, show that the person was not meant to be an editor.
NOT_AN_EDITOR = _VIEWER | _NOT_ENROLLED | {"owner"}
#: The words in NOT_AN_EDITOR that are also people's names.
SURNAMES = _words("guest, gast, read, reader")
#: The statuses of people who get access.
ACTIVE = _STUDENT | _words(
    """yes, y, true, ok, active, available, current, enrolled, registered, accepted, confirmed,
    invited, ja, aktiv, angemeldet, eingeschrieben, zugelassen, oui, actif, inscrit, sí, sim,
    activo, ativo, attivo, inscrito, matriculado, активен, 正常, 活动, 활성"""
)
#: The words that mark a person as no longer in the class, under whatever heading they stand.
DROPPED = _words(
    """inactive, suspended, dropped, withdrawn, unenrolled, not enrolled, inaktiv, gesperrt,
    abgemeldet, suspendu, inactif, suspendido, inactivo"""
)
#: The statuses of people who get no access.
INACTIVE = _NOT_ENROLLED | DROPPED
INACTIVE |= _words(
    """no, n, false, deleted, disabled, unavailable, not current, rejected, cancelled, canceled,
    nein, non"""
)
#: What an export has in place of a group, for a person who is in none.
NO_GROUP = _words(
    """no group, no groups, none, n/a, unassigned, not in a group, keine gruppe, keine gruppen,
    ohne gruppe, aucun groupe, pas de groupe, sin grupo, no hay grupos, 无, なし, 없음"""
)
#: The labels of the rows that a gradebook has beside its students' rows.
GRADEBOOK_ROWS = _words(
    "points possible, manual posting, muted, date, points, class average, total"
)
