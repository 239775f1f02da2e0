"""The parts of a platform's messages that are used: launch claims, course members and line items."""

from typing import Annotated, Any, Literal

from pydantic import AliasPath, BaseModel, BeforeValidator, ConfigDict, Field

_CLAIM = "https://purl.imsglobal.org/spec/lti/claim/"
_GRADE_SERVICE = "https://purl.imsglobal.org/spec/lti-ags/claim/endpoint"
_ROSTER_SERVICE = "https://purl.imsglobal.org/spec/lti-nrps/claim/namesroleservice"
_DEEP_LINKING = "https://purl.imsglobal.org/spec/lti-dl/claim/deep_linking_settings"
_COURSE_ROLE_PREFIX = "http://purl.imsglobal.org/vocab/lis/v2/membership"
_STAFF_ROLES = {"Instructor", "TeachingAssistant", "ContentDeveloper", "Administrator"}
_TEST_USER_ROLE = "http://purl.imsglobal.org/vocab/lti/system/person#TestUser"

Id = Annotated[str, Field(min_length=1, max_length=255)]
Text = Annotated[str, BeforeValidator(lambda value: value or "")]


class _Message(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, validate_by_name=True)


class CourseMember(_Message):
    """A member from Names and Roles. Only `subject` is verified: a user may be able to edit the other details."""

    subject: Id = Field(validation_alias="user_id")
    roles: list[str]
    status: Text = ""
    email: Text = ""
    name: Text = ""
    given_name: Text = ""
    family_name: Text = ""
    student_id: Text = Field("", validation_alias="lis_person_sourcedid")
    user_name: Text = Field("", validation_alias="ext_user_username")
    """Only Moodle sends it."""

    @property
    def course_roles(self) -> set[str]:
        """The roles in this course, such as Learner. An institution's Instructor may be a student here."""
        roles = {role.replace(f"{_COURSE_ROLE_PREFIX}#", "") for role in self.roles}
        return {role.replace(f"{_COURSE_ROLE_PREFIX}/", "").partition("#")[0] for role in roles}

    @property
    def is_staff(self) -> bool:
        return bool(self.course_roles & _STAFF_ROLES)

    @property
    def is_student(self) -> bool:
        return "Learner" in self.course_roles and not self.is_staff

    @property
    def can_select_content(self) -> bool:
        """A platform's own admins may edit a course without having a role in it."""
        is_admin = any(role.endswith("/person#Administrator") for role in self.roles)
        return self.is_staff or (is_admin and not self.is_student)

    @property
    def is_test_user(self) -> bool:
        return _TEST_USER_ROLE in self.roles


class LaunchUser(CourseMember):
    subject: Id = Field(validation_alias="sub")
    roles: list[str] = Field(validation_alias=f"{_CLAIM}roles")
    student_id: Text = Field("", validation_alias=AliasPath(f"{_CLAIM}lis", "person_sourcedid"))
    user_name: Text = Field("", validation_alias=AliasPath(f"{_CLAIM}ext", "user_username"))


class Launch(_Message):
    """The claims of a launch, other than those about its user."""

    message_type: Literal["LtiResourceLinkRequest", "LtiDeepLinkingRequest"] = Field(
        validation_alias=f"{_CLAIM}message_type"
    )
    version: Literal["1.3.0"] = Field(validation_alias=f"{_CLAIM}version")
    deployment_id: Id = Field(validation_alias=f"{_CLAIM}deployment_id")
    target_url: Text = Field("", validation_alias=f"{_CLAIM}target_link_uri")
    context_id: Id = Field(validation_alias=AliasPath(f"{_CLAIM}context", "id"))
    context_title: Text = Field("", validation_alias=AliasPath(f"{_CLAIM}context", "title"))
    resource_link_id: Text = Field("", validation_alias=AliasPath(f"{_CLAIM}resource_link", "id"))
    resource_title: Text = Field("", validation_alias=AliasPath(f"{_CLAIM}resource_link", "title"))
    challenge_slug: Text = Field("", validation_alias=AliasPath(f"{_CLAIM}custom", "challenge"))
    memberships_url: str | None = Field(None, validation_alias=AliasPath(_ROSTER_SERVICE, "context_memberships_url"))
    line_items_url: str | None = Field(None, validation_alias=AliasPath(_GRADE_SERVICE, "lineitems"))
    line_item_url: str | None = Field(None, validation_alias=AliasPath(_GRADE_SERVICE, "lineitem"))
    grade_scopes: list[str] = Field([], validation_alias=AliasPath(_GRADE_SERVICE, "scope"))
    return_url: Text = Field("", validation_alias=AliasPath(_DEEP_LINKING, "deep_link_return_url"))
    return_data: Any = Field(None, validation_alias=AliasPath(_DEEP_LINKING, "data"))

    @property
    def is_deep_linking(self) -> bool:
        return self.message_type == "LtiDeepLinkingRequest"


class LineItem(_Message):
    url: str = Field(validation_alias="id")
    label: Text = ""
    tag: Text = ""
    """The challenge's slug, if deep linking created it."""
